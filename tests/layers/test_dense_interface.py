"""Linear and Conv1d as objects: options, weights, copies and refusals."""

import copy
import json
import os
import pickle
import sys

import numpy as np
import pytest
from support import assert_same_bits, run_python

import cyops

LAYERS = {
    "Linear(5, 4)": lambda: cyops.Linear(5, 4),
    "Linear(5, 4, bias=False, activation=('elu', 0.5, 0.0), dtype='float64')": lambda: cyops.Linear(
        5, 4, bias=False, activation=("Elu", 0.5), dtype=float
    ),
    "Linear(5, 4, weight_dtype='int8')": lambda: cyops.Linear(5, 4).quantize(np.int8),
    "Conv1d(5, 4, 3, padding=1)": lambda: cyops.Conv1d(5, 4, (3,), padding="SAME"),
    "Conv1d(5, 4, 2, stride=2, padding=(3, 0), dilation=3, activation='relu')": lambda: (
        cyops.Conv1d(5, 4, 2, stride=2, padding=np.array([3, 0]), dilation=3, activation="relu")
    ),
}
X = np.linspace(-1, 1, 45).reshape(9, 5)
WEIGHT = np.ones((4, 5), np.float32)


@pytest.mark.parametrize("name", LAYERS)
def test_copies_have_the_same_maths(name):
    layer = LAYERS[name]()
    rebuilt = type(layer)(**json.loads(json.dumps(layer.config)))
    rebuilt.load_state_dict(layer.state_dict())
    for other in (rebuilt, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert (other.config, repr(other)) == (layer.config, name)
        assert_same_bits(other(X), layer(X))


def test_names_shapes_and_seeds():
    weights = cyops.Conv1d(8, 40, 2, rng=1).state_dict()
    assert {name: w.shape for name, w in weights.items()} == {"weight": (40, 8, 2), "bias": (40,)}
    assert 0.24 < np.abs(weights["weight"]).max() <= 0.25
    assert_same_bits(cyops.Conv1d(8, 40, 2, rng=np.random.default_rng(1)).state_dict(), weights)


@pytest.mark.parametrize("sizes", [(5, 4), (5, 4, 1), (5, 4, 3)])
def test_backward_keeps_what_it_was_made_with(sizes):
    layer = (cyops.Linear if len(sizes) == 2 else cyops.Conv1d)(*sizes, activation="tanh")
    x = X.astype(np.float32)
    y, *_, backward = layer.vjp(x)
    grad_y = y.copy()
    want = copy.deepcopy(backward(grad_y))
    layer.load_state_dict({name: 0 * w for name, w in layer.state_dict().items()})
    for array in (x, y, *backward(grad_y).weights.values()):
        array[...] = np.nan
    assert_same_bits(backward(grad_y), want)
    assert_same_bits(backward(None), backward(np.zeros_like(grad_y)))
    with pytest.raises(ValueError, match=r"grad_y must have shape y\.shape"):
        backward(grad_y[1:])


def test_a_stream_keeps_its_weights():
    conv = cyops.Conv1d(5, 4, 3)
    stream, (want, _) = conv.stream(), conv(X)
    conv.load_state_dict({name: 0 * w for name, w in conv.state_dict().items()})
    assert_same_bits([stream.push([]), stream.push(X.tolist())], [want[:0], want])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"in_channels": 0}, ValueError, "in_channels must be at least 1, got 0"),
        ({"kernel_size": (3, 3)}, TypeError, "kernel_size must be an integer"),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"dilation": 2**31}, ValueError, "dilation must be at most 2147483647"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"padding": (1, 0.5)}, TypeError, r"padding\[1\] must be an integer"),
        ({"padding": (1, 2, 3)}, ValueError, r"padding must be a number or \(before, after\)"),
        ({"padding": "reflect"}, ValueError, "padding must be one of valid, same"),
        ({"padding": "same", "stride": 2}, ValueError, "padding must be in rows for a stride of 2"),
        ({"activation": "gelu"}, ValueError, "activation must be one of"),
        ({"bias": "False"}, TypeError, "bias must be True or False"),
        ({"dtype": np.float16}, ValueError, "dtype must be float32 or float64"),
        ({"in_channels": 10**12, "out_channels": 10**12}, ValueError, "dimension exceeded"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        cyops.Conv1d(**{"in_channels": 2, "out_channels": 3, "kernel_size": 3} | options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cyops.Linear(5, 4)(X.T), ValueError, r"5 features, got shape \(5, 9\)"),
        (lambda: cyops.Linear(1, 4)(1.0), ValueError, r"1 features, got shape \(\)"),
        (lambda: cyops.Linear(5, 4).quantize("int4"), ValueError, "dtype must be one of"),
        (lambda: cyops.Conv1d(5, 4, 3)(X.T[None]), ValueError, "5 channels, in its last axis"),
        (lambda: cyops.Conv1d(5, 4, 3)(X[0]), ValueError, "x must be ragged"),
        (lambda: cyops.Conv1d(5, 4, 3)(X, batch_first=[]), TypeError, "batch_first"),
        (lambda: cyops.Conv1dStream(WEIGHT), TypeError, "layer must be a Conv1d, got ndarray"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("state_dict", "prefix", "error", "message"),
    [
        ([WEIGHT], "", TypeError, "state_dict must be a mapping"),
        ({"weight": WEIGHT}, None, TypeError, "prefix must be a string"),
        ({"fc.weight": WEIGHT}, "", ValueError, r"must hold weight, got keys such as \['fc.w"),
        ({"fc.weight_g": WEIGHT, "other": 0}, "fc.", ValueError, r"such as \['fc.weight_g'\]"),
        ({"weight": WEIGHT, "running_mean": 0}, "", ValueError, r"surplus \['running_mean'\]"),
        ({"weight": WEIGHT[..., None]}, "", ValueError, r"\(out_features, in_features\), got"),
        ({"weight": WEIGHT, "bias": WEIGHT[0]}, "", ValueError, r"bias must have shape \(4,\)"),
        ({"weight": WEIGHT.astype(np.int8)}, "", ValueError, "quantised weights"),
    ],
)
def test_bad_state_dicts(state_dict, prefix, error, message):
    with pytest.raises(error, match=message):
        cyops.Linear.from_torch(state_dict, prefix=prefix)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan needs address space")
def test_a_convolution_needs_no_memory_for_its_windows():
    """Side by side, they would take 400 MB."""
    run_python("""
        import resource, numpy as np, cyops
        cyops.set_num_threads(1)
        conv, x = cyops.Conv1d(4, 1, 128, dilation=2), np.ones((200_000, 4), np.float32)
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**25,) * 2)
        assert np.array_equal(conv(x)[0][-1:], conv(x[:255])[0])
    """)
