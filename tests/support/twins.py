"""The recurrent formulas in plain NumPy and float64, one step of one sequence at a time."""

import numpy as np


def sigmoid(v):
    return 0.5 + 0.5 * np.tanh(0.5 * v)


ACTIVATIONS = {
    "sigmoid": lambda v, a, b: sigmoid(v),
    "tanh": lambda v, a, b: np.tanh(v),
    "relu": lambda v, a, b: np.maximum(v, 0),
    "identity": lambda v, a, b: v,
    "affine": lambda v, a, b: a * v + b,
    "leakyrelu": lambda v, a, b: np.where(v < 0, a * v, v),
    "thresholdedrelu": lambda v, a, b: np.where(v <= a, 0, v),
    "scaledtanh": lambda v, a, b: a * np.tanh(b * v),
    "hardsigmoid": lambda v, a, b: np.clip(a * v + b, 0, 1),
    "elu": lambda v, a, b: np.where(v < 0, a * np.expm1(np.minimum(v, 0)), v),
    "softsign": lambda v, a, b: v / (1 + np.abs(v)),
    "softplus": lambda v, a, b: np.logaddexp(v, 0),
}


def activation(description, clip=None):
    name, alpha, beta = (description, 0, 0) if isinstance(description, str) else description
    bound = clip or np.inf
    return lambda v: ACTIVATIONS[name.lower()](np.clip(v, -bound, bound), alpha, beta)


def walks(lengths, reverse):
    """Each sequence's number and its rows, in the order that they are processed."""
    offsets = np.cumsum([0, *lengths])
    for n in range(len(lengths)):
        yield n, range(offsets[n], offsets[n + 1])[:: -1 if reverse else 1]


def fusion_lstm(
    x, lengths, weight_x, weight_h, bias, h0=None, c0=None, *, is_reverse=False,
    gate_activation="sigmoid", cell_activation="tanh", candidate_activation="tanh",
):  # fmt: skip
    gate, squash, candidate = map(
        activation, (gate_activation, cell_activation, candidate_activation)
    )
    units = len(weight_h)
    bias = np.pad(bias[0].astype(float), (0, 7 * units - bias.size))
    p_i, p_f, p_o = bias[4 * units :].reshape(3, units)
    hidden, cell = np.zeros((2, len(x), units))
    for n, rows in walks(lengths, is_reverse):
        h, c = np.zeros((2, units)) if h0 is None else np.array([h0[n], c0[n]], float)
        for t in rows:
            z = x[t].astype(float) @ weight_x + h @ weight_h + bias[: 4 * units]
            z_c, z_i, z_f, z_o = z.reshape(4, units)
            c = cell[t] = gate(z_f + p_f * c) * c + gate(z_i + p_i * c) * candidate(z_c)
            h = hidden[t] = gate(z_o + p_o * c) * squash(c)
    return hidden, cell


def fusion_gru(
    x, lengths, weight_x, weight_h, bias=None, h0=None, *, origin_mode=False, is_reverse=False,
    gate_activation="sigmoid", **names,
):  # fmt: skip
    gate, candidate = activation(gate_activation), activation(names.get("activation", "tanh"))
    units = len(weight_h)
    w_gates = weight_h.ravel()[: 2 * units**2].reshape(units, -1)
    w_candidate = weight_h.ravel()[2 * units**2 :].reshape(units, -1)
    hidden = np.zeros((len(x), units))
    for n, rows in walks(lengths, is_reverse):
        h = np.zeros(units) if h0 is None else h0[n].astype(float)
        for t in rows:
            a = x[t].astype(float) @ weight_x + (0 if bias is None else bias[0])
            u, r = gate(a[: 2 * units] + h @ w_gates).reshape(2, units)
            g = candidate(a[2 * units :] + (r * h) @ w_candidate)
            h = hidden[t] = u * h + (1 - u) * g if origin_mode else (1 - u) * h + u * g
    return hidden


def rnn(x, hx, flat, *, hidden_size, num_layers, bidirectional, bias, nonlinearity):
    values = iter(flat.astype(float).ravel())

    def take(*shape):
        return np.fromiter(values, float, np.prod(shape)).reshape(shape)

    reserve_space = []
    for _ in range(num_layers):
        outputs = []
        for order in (1, -1)[: 1 + bidirectional]:
            w_ih, w_hh = take(hidden_size, x.shape[2]), take(hidden_size, hidden_size)
            b = take(2, hidden_size).sum(0) if bias else 0
            states = [hx[len(reserve_space)]]
            for frame in x[::order]:
                states.append(activation(nonlinearity)(frame @ w_ih.T + states[-1] @ w_hh.T + b))
            reserve_space.append(states[1:])
            outputs.append(states[1:][::order])
        x = np.concatenate(outputs, axis=2)
    return x, np.array(reserve_space)[:, -1], np.array(reserve_space)


def lstm_step(w, acts, config, x, h, c):
    p_i, p_f, p_o = np.split(w.get("weight_peephole", np.zeros(3)), 3)
    z = w["weight_ih"] @ x + w["weight_hh"] @ h + w.get("bias_ih", 0) + w.get("bias_hh", 0)
    z_i, z_f, z_g, z_o = np.split(z, 4)
    c = acts[0](z_f + p_f * c) * c + acts[0](z_i + p_i * c) * acts[1](z_g)
    h = acts[0](z_o + p_o * c) * acts[2](c)
    return w["weight_hr"] @ h if config["proj_size"] else h, c


def gru_step(w, acts, config, x, h, c):
    x_r, x_u, x_n = np.split(w["weight_ih"] @ x + w.get("bias_ih", 0), 3)
    h_r, h_u, h_n = np.split(w["weight_hh"] @ h + w.get("bias_hh", 0), 3)
    r, u = acts[0](x_r + h_r), acts[0](x_u + h_u)
    before = np.split(w["weight_hh"] @ (r * h) + w.get("bias_hh", 0), 3)[2]
    return u * h + (1 - u) * acts[1](x_n + (r * h_n if config["reset_after"] else before)), c


def elman_step(w, acts, config, x, h, c):
    z = w["weight_ih"] @ x + w["weight_hh"] @ h + w.get("bias_ih", 0) + w.get("bias_hh", 0)
    return acts[0](z), c


def layer(model, x, lengths, state):
    """What `model(x, lengths, state)` should return, for ragged x."""
    config, kind = model.config, type(model).__name__
    step, usual = {
        "LSTM": (lstm_step, ["sigmoid", "tanh", "tanh"]),
        "GRU": (gru_step, ["sigmoid", "tanh"]),
        "RNN": (elman_step, [config.get("nonlinearity")]),
    }[kind]
    names = (config["activations"] or usual) * 2
    h, c = (part.astype(float) for part in (state if kind == "LSTM" else (state, state)))
    k = 0
    for level in range(config["num_layers"]):
        outputs = []
        for direction in range(1 + config["bidirectional"]):
            suffix = f"_l{level}" + "_reverse" * direction
            weights = {
                name.removesuffix(suffix): array.astype(float)
                for name, array in model.state_dict().items()
            }
            own = names[direction * len(usual) :][: len(usual)]
            acts = [activation(name, config["clip"]) for name in own[:2]]
            acts += map(activation, own[2:])
            y = np.zeros((len(x), h.shape[2]))
            for n, rows in walks(lengths, config["reverse"] or direction):
                for t in rows:
                    h[k, n], c[k, n] = step(weights, acts, config, x[t], h[k, n], c[k, n])
                    y[t] = h[k, n]
            outputs.append(y)
            k += 1
        x = np.hstack(outputs)
    return x, (h, c) if kind == "LSTM" else h
