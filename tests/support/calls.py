"""Every operator and kind of layer behind one interface, for the rules that hold for them all."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import cyops
from support import leaves
from support.models import model


class Call(NamedTuple):
    arrays: list  # the floating inputs, x first
    forward: Callable  # (lod, *arrays) to a list of results
    backward: Callable  # (the results' gradients, lod, *arrays) to the arrays' gradients


def fusion_lstm(draw, lengths, inputs, units):
    shapes = [(inputs, 4 * units), (units, 4 * units), (1, 7 * units), *[(len(lengths), units)] * 2]
    return Call(
        draw((sum(lengths), inputs), *shapes),
        lambda lod, x, *rest: cyops.fusion_lstm(x, lod, *rest),
        lambda g, lod, x, *rest: cyops.fusion_lstm_grad(g[0], x, lod, *rest, grad_cell=g[1]),
    )


def fusion_gru(draw, lengths, inputs, units):
    shapes = [(inputs, 3 * units), (units, 3 * units), (1, 3 * units), (len(lengths), units)]
    return Call(
        draw((sum(lengths), inputs), *shapes),
        lambda lod, x, *rest: [cyops.fusion_gru(x, lod, *rest, is_reverse=True)],
        lambda g, lod, x, *rest: cyops.fusion_gru_grad(*g, x, lod, *rest, is_reverse=True),
    )


def rnn(draw, lengths, inputs, units):
    options = {"hidden_size": units, "num_layers": 2, "bidirectional": True}
    x_shape = (max(lengths, default=0), len(lengths), inputs)
    return Call(
        draw(x_shape, (4, len(lengths), units), (2 * units * (inputs + 4 * units + 4),)),
        lambda _, *arrays: cyops.rnn(*arrays, **options)[:2],
        lambda g, _, *arrays: cyops.rnn_grad(
            *g, *arrays, cyops.rnn(*arrays, **options)[2], **options
        ),
    )


def row_conv(draw, lengths, inputs, units):
    return Call(
        draw((sum(lengths), inputs), (units, inputs)),
        lambda lod, x, weight: [cyops.row_conv(x, lod, weight)],
        lambda g, lod, x, weight: cyops.row_conv_grad(*g, x, lod, weight),
    )


def log_softmax(draw, lengths, inputs, units):
    return Call(
        draw((sum(lengths), inputs, units)),
        lambda _, x: [cyops.log_softmax(x, 1)],
        lambda g, _, x: [cyops.log_softmax_grad(*g, cyops.log_softmax(x, 1), 1)],
    )


def ctc(draw, lengths, inputs, units):
    counts = np.minimum(lengths, 2).astype(int)
    labels = 1 + np.arange(counts.sum()) % 2

    def backward(g, lod, x):
        _, gradient = cyops.ctc_loss_and_grad(x, lod, labels, counts)
        return [gradient * np.repeat(np.asarray(g[0]), lengths)[:, None]]

    return Call(
        draw((sum(lengths), inputs + 2)),
        lambda lod, x: [cyops.ctc_loss(x, lod, labels, counts)],
        backward,
    )


def layer_call(name):
    def make(draw, lengths, inputs, units):
        (x,) = draw((sum(lengths), inputs))
        layer = model(name, inputs, units, x.dtype)

        def whole(parts):
            return tuple(parts) if len(parts) == 2 else parts[0]

        return Call(
            [x, *draw(*(part.shape for part in leaves(layer.zero_state(len(lengths)))))],
            lambda lod, x, *state: leaves(layer(x, lod, whole(state))),
            lambda g, lod, x, *state: leaves(
                layer.vjp(x, lod, whole(state))[2](g[0], whole(g[1:]))[:2]
            ),
        )

    return make


CALLS = {make.__name__: make for make in (fusion_lstm, fusion_gru, rnn, row_conv, log_softmax, ctc)}
CALLS |= {
    name: layer_call(name) for name in ("lstm-both-ways", "lstm-projected", "gru", "rnn-relu")
}
RAGGED = [name for name in CALLS if name not in ("rnn", "log_softmax")]

every_call = pytest.mark.parametrize("name", CALLS)
ragged_calls = pytest.mark.parametrize("name", RAGGED)


def make_call(name, lengths, inputs=5, units=19, dtype=np.float32):
    """Its inputs are the same numbers in either dtype."""
    rng, scale = np.random.default_rng(0), (inputs + units) ** -0.5

    def draw(*shapes):
        return [rng.normal(0, scale, shape).astype(np.float32).astype(dtype) for shape in shapes]

    return CALLS[name](draw, lengths, inputs, units)


def both_passes(call, lod, hold=lambda array: array):
    """The results, and the gradients of half their sum of squares, with inputs held as told."""
    arrays = [hold(array) for array in call.arrays]
    results = call.forward(lod, *arrays)
    return results, call.backward([hold(result) for result in results], lod, *arrays)
