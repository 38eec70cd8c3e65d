"""Recurrent layers and their gradients in plain NumPy, with no work on padding."""

from collections.abc import Callable

import numpy as np

from perf.cases import WEIGHT_KINDS, Arrays, Recurrent

Array = np.ndarray
# A cell maps the projected input, h, c, W_hh.T and b_hh to the next h and c, what the last gate
# multiplied by W_hh, and a function from the gradients of the next h and c to those of the input
# product, the recurrent product, h and c. Only the LSTM uses c.
CellBackward = Callable[[Array, Array], tuple[Array, Array, Array, Array]]
Step = tuple[Array, Array, Array, CellBackward]
Backward = Callable[[Array], Arrays]


def sigmoid(v: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * v)


def lstm(a: Array, h: Array, c: Array, w: Array, b: Array) -> Step:
    i, f, g, o = (a + h @ w + b).reshape(len(h), 4, -1).swapaxes(0, 1)
    i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
    next_c = f * c + i * g
    squashed = np.tanh(next_c)

    def backward(dh: Array, dc: Array) -> tuple[Array, Array, Array, Array]:
        dc = dc + dh * o * (1 - squashed**2)
        di, df = dc * g * i * (1 - i), dc * c * f * (1 - f)
        dz = np.hstack([di, df, dc * i * (1 - g**2), dh * squashed * o * (1 - o)])
        return dz, dz, dz @ w.T, dc * f

    return o * squashed, next_c, h, backward


def gru(a: Array, h: Array, c: Array, w: Array, b: Array) -> Step:
    size = h.shape[1]
    product = h @ w + b
    r, u = np.hsplit(sigmoid(a[:, :-size] + product[:, :-size]), 2)
    g = np.tanh(a[:, -size:] + r * product[:, -size:])

    def backward(dh: Array, dc: Array) -> tuple[Array, Array, Array, Array]:
        dg = dh * (1 - u) * (1 - g**2)
        gates = [dg * product[:, -size:] * r * (1 - r), dh * (h - g) * u * (1 - u)]
        dz = np.hstack([*gates, dg * r])
        return np.hstack([*gates, dg]), dz, dh * u + dz @ w.T, dc

    return g + u * (h - g), c, h, backward


def gru_reset_before(a: Array, h: Array, c: Array, w: Array, b: Array) -> Step:
    size = h.shape[1]
    r, u = np.hsplit(sigmoid(a[:, :-size] + h @ w[:, :-size] + b[:-size]), 2)
    reset = r * h
    g = np.tanh(a[:, -size:] + reset @ w[:, -size:] + b[-size:])

    def backward(dh: Array, dc: Array) -> tuple[Array, Array, Array, Array]:
        dg = dh * (1 - u) * (1 - g**2)
        dreset = dg @ w[:, -size:].T
        dz = np.hstack([dreset * reset * (1 - r), dh * (h - g) * u * (1 - u), dg])
        return dz, dz, dh * u + dreset * r + dz[:, :-size] @ w[:, :-size].T, dc

    return g + u * (h - g), c, reset, backward


def elman(a: Array, h: Array, c: Array, w: Array, b: Array) -> Step:
    next_h = np.tanh(a + h @ w + b)

    def backward(dh: Array, dc: Array) -> tuple[Array, Array, Array, Array]:
        dz = dh * (1 - next_h**2)
        return dz, dz, dz @ w.T, dc

    return next_h, c, h, backward


class Network:
    def __init__(self, case: Recurrent) -> None:
        self.case = case
        cells = {"LSTM": lstm, "GRU": gru_reset_before if case.reset_before else gru, "RNN": elman}
        self.cell = cells[case.cell]
        self.weights = {name: weight.T.copy() for name, weight in case.weights().items()}
        self.state = case.state()[:, 0] * (case.call == "step")
        # The rows of each step, longest sequence first, walking forwards and backwards.
        order = np.argsort(case.lengths)[::-1]
        lengths, ends = np.array(case.lengths)[order], np.cumsum(case.lengths)[order]
        self.walks = (
            [(ends - lengths + t)[lengths > t] for t in range(lengths[0])],
            [(ends - 1 - t)[lengths > t] for t in range(lengths[0])],
        )

    def __call__(self, x: Array) -> tuple[Array, Backward]:
        tape = []
        for layer in range(self.case.layers):
            walks = zip(self.case.suffixes(layer), self.walks, strict=False)
            outputs, backwards = zip(*(self.walk(x, *walk) for walk in walks), strict=True)
            x = np.hstack(outputs)
            tape.append(backwards)

        def backward(grad_y: Array) -> Arrays:
            grads = {"x": grad_y}
            for backwards in reversed(tape):
                halves = np.hsplit(grads["x"], len(backwards))
                parts = [back(half) for back, half in zip(backwards, halves, strict=True)]
                grads["x"] = np.sum([part.pop("x") for part in parts], axis=0)
                for part in parts:
                    grads |= part
            return grads

        return x, backward

    def walk(self, x: Array, suffix: str, steps: list[Array]) -> tuple[Array, Backward]:
        w_ih, w_hh, b_ih, b_hh = (self.weights[kind + suffix] for kind in WEIGHT_KINDS)
        size = self.case.hidden
        projected = x @ w_ih + b_ih
        y = np.empty((len(x), size), x.dtype)
        h, c = self.state
        tape = []
        for rows in steps:
            previous = h[: len(rows)]
            h, c, operand, back = self.cell(projected[rows], previous, c[: len(rows)], w_hh, b_hh)
            y[rows] = h
            if self.case.gradient:
                tape.append((rows, previous, operand, back))

        def backward(grad_y: Array) -> Arrays:
            da, dz = np.empty((2, *projected.shape), x.dtype)
            states, operands = np.empty((2, *y.shape), x.dtype)
            dh, dc = np.zeros_like(self.state)
            for rows, previous, operand, back in reversed(tape):
                n = len(rows)
                da[rows], dz[rows], dh[:n], dc[:n] = back(dh[:n] + grad_y[rows], dc[:n])
                states[rows], operands[rows] = previous, operand
            grad_w_hh = np.vstack([dz[:, :-size].T @ states, dz[:, -size:].T @ operands])
            grads = (da.T @ x, grad_w_hh, da.sum(0), dz.sum(0))
            names = [kind + suffix for kind in WEIGHT_KINDS]
            return {"x": da @ w_ih.T, **dict(zip(names, grads, strict=True))}

        return y, backward
