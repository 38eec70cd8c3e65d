"""Plain NumPy: the baseline, and the reference against which the others are checked.

A result is "y"; a gradient has the name of its input.
"""

from collections.abc import Iterator
from functools import partial, singledispatch

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from perf.cases import (
    CRF,
    CTC,
    WEIGHT_KINDS,
    Arrays,
    Case,
    Conv1d,
    Linear,
    LinearScan,
    LogSoftmax,
    Recurrent,
    Reshape,
    RowConv,
    SelectiveScan,
    Silero,
)
from perf.contenders import Entry
from perf.contenders.numpy_recurrence import Network

VERSION = f"NumPy {np.__version__}"


@singledispatch
def entries(case: Case, threads: int) -> Iterator[Entry]:
    raise NotImplementedError(case)


@entries.register
def recurrent(case: Recurrent, threads: int) -> Iterator[Entry]:
    network, x, grad_y = Network(case), case.x(), case.grad_y()

    def run() -> Arrays:
        y, backward = network(x)
        return {"y": y, **backward(grad_y)} if case.gradient else {"y": y}

    if case.backward_only:
        _, backward = network(x)
        yield Entry("NumPy", lambda: backward(grad_y), dict)
    else:
        yield Entry("NumPy", run, dict)


@entries.register
def row_conv(case: RowConv, threads: int) -> Iterator[Entry]:
    weight, grad_y = case.weight(), case.grad_y()
    ahead = sliding_window_view(case.image()[0, 0], case.context, axis=0)
    behind = sliding_window_view(np.pad(grad_y, ((case.context - 1, 0), (0, 0))), case.context, 0)

    def run() -> Arrays:
        if not case.gradient:
            return {"y": np.einsum("tdk,kd->td", ahead, weight)}
        grad_x = np.einsum("tdk,kd->td", behind, weight[::-1])
        return {"x": grad_x, "weight": np.einsum("tdk,td->kd", ahead, grad_y)}

    yield Entry("NumPy", run, dict)


def scanned(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Every h = a * h + b, along the second axis."""
    h = b.copy()
    for t in range(1, h.shape[1]):
        h[:, t] += a[:, t] * h[:, t - 1]
    return h


def scanned_back(grad_h: np.ndarray, a: np.ndarray, h: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of a and b."""
    grad_b = scanned(np.roll(a, -1, 1)[:, ::-1], grad_h[:, ::-1])[:, ::-1]
    grad_a = grad_b * np.roll(h, 1, 1)
    grad_a[:, 0] = 0
    return grad_a, grad_b


@entries.register
def linear_scan(case: LinearScan, threads: int) -> Iterator[Entry]:
    (a, b), grad_y = case.inputs().values(), case.grad_y()

    def run() -> Arrays:
        y = scanned(a, b)
        return (
            dict(zip("ab", scanned_back(grad_y, a, y), strict=True)) if case.gradient else {"y": y}
        )

    yield Entry("NumPy", run, dict)


@entries.register
def selective_scan(case: SelectiveScan, threads: int) -> Iterator[Entry]:
    (u, delta, A, B, C, D, z), grad_y = case.inputs().values(), case.grad_y()

    def run() -> Arrays:
        d, gate = np.logaddexp(0, delta), 1 / (1 + np.exp(-z))
        decay = np.exp(d[..., None] * A)
        h = scanned(decay, (d * u)[..., None] * B[:, :, None])
        ungated = (h @ C[..., None])[..., 0] + D * u
        if not case.gradient:
            return {"y": ungated * z * gate}
        g = grad_y * z * gate
        grad_decay, grad_h = scanned_back(g[..., None] * C[:, :, None], decay, h)
        grad_exponent, grad_drive = grad_decay * decay, (grad_h @ B[..., None])[..., 0]
        return {
            "y": ungated * z * gate,
            "u": grad_drive * d + g * D,
            "delta": (grad_drive * u + (grad_exponent * A).sum(3)) / (1 + np.exp(-delta)),
            "A": (grad_exponent * d[..., None]).sum((0, 1)),
            "B": ((d * u)[:, :, None] @ grad_h)[:, :, 0],
            "C": (g[:, :, None] @ h)[:, :, 0],
            "D": (g * u).sum((0, 1)),
            "z": grad_y * ungated * gate * (1 + z * (1 - gate)),
        }

    yield Entry("NumPy", run, dict)


def normalise(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = x - x.max(axis, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis, keepdims=True))
    return shifted


@entries.register
def log_softmax(case: LogSoftmax, threads: int) -> Iterator[Entry]:
    x, axis = case.x(), case.axis
    if case.gradient:
        y, dy = normalise(x, axis), case.grad_y()
        yield Entry("NumPy", lambda: {"x": dy - np.exp(y) * dy.sum(axis, keepdims=True)}, dict)
    else:
        yield Entry("NumPy", lambda: {"y": normalise(x, axis)}, dict)


@entries.register
def reshape(case: Reshape, threads: int) -> Iterator[Entry]:
    x = case.x()
    yield Entry("NumPy", lambda: x.reshape(case.target).copy(), lambda y: {"y": y})


def path_scores(emitted: np.ndarray, symbols: np.ndarray) -> np.ndarray:
    """Return CTC's log alpha, given each symbol's log-probabilities, (batch, steps, symbols)."""
    skip = np.where(symbols[:, 2:] != symbols[:, :-2], 0, -np.inf)
    alpha = np.full(emitted.shape, -np.inf)
    alpha[:, 0, :2] = emitted[:, 0, :2]
    for t in range(1, emitted.shape[1]):
        before, now = alpha[:, t - 1], alpha[:, t]
        now[:] = before
        now[:, 1:] = np.logaddexp(now[:, 1:], before[:, :-1])
        now[:, 2:] = np.logaddexp(now[:, 2:], before[:, :-2] + skip)
        now += emitted[:, t]
    return alpha


@entries.register
def ctc(case: CTC, threads: int) -> Iterator[Entry]:
    logits = case.logits()
    symbols = np.zeros((case.batch, 2 * case.label_length + 1), int)
    symbols[:, 1::2] = case.labels()

    def run() -> Arrays:
        log_probs = normalise(logits, -1)
        emitted = np.take_along_axis(log_probs, symbols[:, None], axis=2)
        alpha = path_scores(emitted, symbols)
        beta = path_scores(emitted[:, ::-1, ::-1], symbols[:, ::-1])[:, ::-1, ::-1]
        loss = -np.logaddexp(alpha[:, -1, -1], alpha[:, -1, -2])
        occupancy = np.exp(alpha + beta - emitted + loss[:, None, None])
        grad = np.exp(log_probs)
        for position, symbol in enumerate(symbols.T):
            grad[np.arange(case.batch), :, symbol] -= occupancy[:, :, position]
        return {"y": loss, "logits": grad}

    yield Entry("NumPy", run, dict)


@entries.register
def linear(case: Linear, threads: int) -> Iterator[Entry]:
    x, (weight, bias) = case.x(), case.weights().values()

    def run(matrix: np.ndarray) -> np.ndarray:
        y = x.dot(matrix)
        y += bias
        return y

    yield Entry("NumPy", partial(run, weight.T), lambda y: {"y": y})
    yield Entry("NumPy transposed", partial(run, weight.T.copy()), lambda y: {"y": y})


def convolve(x: np.ndarray, weight: np.ndarray, stride: int, padding: int) -> np.ndarray:
    """`x` is (batch, steps, channels) and `weight` (outputs, channels, taps)."""
    x = np.pad(x, ((0, 0), (padding, padding), (0, 0)))
    windows = sliding_window_view(x, weight.shape[2], axis=1)[:, ::stride]
    return np.tensordot(windows, weight, axes=([2, 3], [1, 2]))


@entries.register
def conv1d(case: Conv1d, threads: int) -> Iterator[Entry]:
    x, (weight, bias) = case.padded(), case.weights().values()
    yield Entry(
        "NumPy",
        lambda: convolve(x, weight, case.stride, case.taps // 2) + bias,
        lambda y: {"y": case.unpad(y)},
    )


@entries.register
def silero(case: Silero, threads: int) -> Iterator[Entry]:
    weights, frames, (h, c) = case.weights(), case.frames(), case.state()
    w_ih, w_hh, b_ih, b_hh = (weights[f"lstm_cell.{kind}"] for kind in WEIGHT_KINDS)

    def sigmoid(v: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -v))

    def run() -> Arrays:
        x = np.pad(frames, ((0, 0), (0, 64)), mode="reflect")[..., None]
        x = np.hypot(*np.split(convolve(x, weights["stft_conv.weight"], 128, 0), 2, axis=-1))
        for name, stride in (("conv1", 1), ("conv2", 2), ("conv3", 2), ("conv4", 1)):
            x = convolve(x, weights[f"{name}.weight"], stride, 1)
            x = np.maximum(x + weights[f"{name}.bias"], 0)
        i, f, g, o = np.split(x[:, 0] @ w_ih.T + h @ w_hh.T + b_ih + b_hh, 4, axis=1)
        y = np.maximum(sigmoid(o) * np.tanh(sigmoid(f) * c + sigmoid(i) * np.tanh(g)), 0)
        return {"y": sigmoid(y @ weights["final_conv.weight"].ravel() + weights["final_conv.bias"])}

    yield Entry("NumPy", run, dict)


@entries.register
def crf(case: CRF, threads: int) -> Iterator[Entry]:
    emissions, (start, end, transitions) = case.emissions().swapaxes(0, 1), case.scores().values()
    truth, weights = case.truth().T, np.exp(transitions)

    def decode() -> Arrays:
        best = start + emissions[0]
        for row in emissions[1:]:
            best = (best[:, :, None] + transitions).max(1) + row
        return {"y": (best + end).max(1)}

    def gradients() -> Arrays:
        """The log-likelihood's gradients. Rescaled probabilities suffice for these mild scores."""
        forward = [np.exp(normalise(start + emissions[0], 1))]
        for row in emissions[1:]:
            reached = forward[-1] @ weights * np.exp(row)
            forward.append(reached / reached.sum(1, keepdims=True))
        marginals, pairs = [np.exp(normalise(np.log(forward[-1]) + end, 1))], 0 * weights
        for earlier in forward[-2::-1]:
            ratios = marginals[-1] / (earlier @ weights)
            pairs -= earlier.T @ ratios * weights
            marginals.append(earlier * (ratios @ weights.T))
        np.add.at(pairs, (truth[:-1], truth[1:]), 1)
        grad = np.eye(case.tags, dtype=np.float32)[truth] - marginals[::-1]
        return {"emissions": grad.swapaxes(0, 1), "transitions": pairs}

    yield Entry("NumPy", gradients if case.gradient else decode, dict)
