"""The scans as plain float64 loops, and inputs for them."""

import numpy as np

BY_ROW = ("u", "delta", "B", "C", "z")
OPTIONAL = ("D", "z", "delta_bias", "state")


def linear_twin(a, b, lengths, state, reverse=False):
    y, state = np.zeros(b.shape), np.array(state, np.float64)
    for n, rows in enumerate(np.split(np.arange(len(b)), np.cumsum(lengths, dtype=int))[:-1]):
        for t in rows[::-1] if reverse else rows:
            y[t] = state[n] = a[t] * state[n] + b[t]
    return y, state


def selective_twin(u, lod, delta, A, B, C, delta_softplus=False, **optional):
    D, z, bias, state = map(optional.get, OPTIONAL)
    d = delta.astype(np.float64) + (0 if bias is None else bias)
    d = np.logaddexp(0, d) if delta_softplus else d
    y = np.zeros(u.shape)
    state = np.zeros((len(lod), *A.shape)) if state is None else np.array(state, np.float64)
    for t, n in enumerate(np.repeat(np.arange(len(lod)), lod)):
        state[n] = np.exp(d[t, :, None] * A) * state[n] + np.outer(d[t] * u[t], B[t])
        y[t] = (state[n] * C[t]).sum(1)
    y = y if D is None else y + D * u
    return y if z is None else y * z / (1 + np.exp(-z.astype(np.float64))), state


def selective_case(lengths, channels, orders, dtype=np.float64, given=OPTIONAL, softplus=True):
    """The keywords of a call, and the gradients of its two results."""
    rng, rows = np.random.default_rng(0), sum(lengths)
    shapes = dict.fromkeys(["u", "delta", "z", "grad_y"], (rows, channels))
    shapes |= dict.fromkeys(["B", "C"], (rows, orders)) | {"A": (channels, orders)}
    shapes |= dict.fromkeys(["D", "delta_bias"], (channels,))
    shapes |= dict.fromkeys(["state", "grad_state"], (len(lengths), channels, orders))
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    for name in ["A"] if softplus else ["A", "delta", "delta_bias"]:
        arrays[name] = np.abs(arrays[name]) * (-1 if name == "A" else 0.3)
    arrays = {k: a.astype(dtype) for k, a in arrays.items() if k in given or k not in OPTIONAL}
    upstream = {name: arrays.pop(name) for name in ("grad_y", "grad_state")}
    return arrays | {"lod": lengths, "delta_softplus": softplus}, upstream
