"""Every operator and kind of layer behind one interface, for the rules that hold for them all."""

import copy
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


def causal_conv(draw, lengths, inputs, units):
    options = {"past": units - 1}
    return Call(
        draw((sum(lengths), inputs), (units, inputs)),
        lambda lod, x, weight: [cyops.row_conv(x, lod, weight, **options)],
        lambda g, lod, x, weight: cyops.row_conv_grad(*g, x, lod, weight, **options),
    )


def linear_scan(draw, lengths, inputs, units):
    return Call(
        draw((sum(lengths), units), (sum(lengths), units), (len(lengths), units)),
        lambda lod, a, b, h: cyops.linear_scan(a, b, lod, h),
        lambda g, lod, a, b, h: cyops.linear_scan_grad(g[0], a, b, lod, h, grad_state=g[1]),
    )


def selective_scan(draw, lengths, inputs, units):
    wide, narrow = (sum(lengths), units), (sum(lengths), inputs)
    shapes = [wide, wide, (units, inputs), narrow, narrow, (units,), wide, (units,)]
    arrays = draw(*shapes, (len(lengths), units, inputs))
    arrays[2] = -np.abs(arrays[2]) - 0.1

    def named(arrays):
        names = cyops.SelectiveScanGradients._fields
        return dict(zip(names, arrays, strict=True), delta_softplus=True)

    return Call(
        arrays,
        lambda lod, *arrays: cyops.selective_scan(lod=lod, **named(arrays)),
        lambda g, lod, *arrays: cyops.selective_scan_grad(
            g[0], lod=lod, **named(arrays), grad_state=g[1]
        ),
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


def crf(draw, lengths, inputs, units):
    tags = np.arange(sum(lengths)) % units

    def loss(lod, x, transitions, start, end):
        return [cyops.crf_loss(x, lod, tags, transitions, start=start, end=end)]

    def backward(g, lod, x, transitions, start, end):
        """The shared gradients are sums, so each sequence is weighted in a call of its own."""
        options = {"transitions": transitions, "start": start, "end": end}
        _, (grad_x, *shared) = cyops.crf_loss_and_grad(x, lod, tags, **options)
        scales, shared = np.asarray(g[0]), [np.zeros_like(part) for part in shared]
        if len(lengths) < 100:  # the tests of larger batches read only the first gradient
            parts = [cyops.unpack(np.asarray(part), lod) for part in (x, tags)]
            for scale, rows, own in zip(scales, *parts, strict=True):
                alone = cyops.crf_loss_and_grad(rows, None, own, **options)[1]
                shared = [a + scale * b for a, b in zip(shared, alone[1:], strict=True)]
        return [grad_x * np.repeat(scales, lengths)[:, None], *shared]

    return Call(draw((sum(lengths), units), (units, units), (units,), (units,)), loss, backward)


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


def dense_call(layer, arrays, lengths_too):
    """`arrays` are x and the weight."""
    bias = layer.state_dict()["bias"]

    def run(method, lod, x, weight):
        own = copy.copy(layer)  # threads may share the call
        own.load_state_dict({"weight": weight, "bias": bias})
        return getattr(own, method)(x, *[lod] * lengths_too)

    def forward(*arguments):
        result = run("__call__", *arguments)
        return [result[0] if lengths_too else result]

    def backward(g, *arguments):
        gradients = run("vjp", *arguments)[-1](*g)
        return gradients.x, gradients.weights["weight"]

    return Call(arrays, forward, backward)


def linear(draw, lengths, inputs, units):
    arrays = draw((sum(lengths), inputs), (units, inputs))
    layer = cyops.Linear(inputs, units, activation="tanh", dtype=arrays[0].dtype, rng=0)
    return dense_call(layer, arrays, lengths_too=False)


def conv1d(draw, lengths, inputs, units):
    arrays = draw((sum(lengths), inputs), (units, inputs, 3))
    options = {"padding": (3, 1), "dilation": 2, "activation": "softsign", "rng": 0}
    layer = cyops.Conv1d(inputs, units, 3, dtype=arrays[0].dtype, **options)
    return dense_call(layer, arrays, lengths_too=True)


CALLS = {
    make.__name__: make
    for make in (fusion_lstm, fusion_gru, rnn, row_conv, log_softmax, ctc, linear, conv1d)
}
CALLS |= {make.__name__: make for make in (causal_conv, linear_scan, selective_scan, crf)}
CALLS |= {
    name: layer_call(name) for name in ("lstm-both-ways", "lstm-projected", "gru", "rnn-relu")
}
RAGGED = [name for name in CALLS if name not in ("rnn", "log_softmax", "linear")]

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
