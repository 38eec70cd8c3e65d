"""Layers that between them use every option, and random inputs for them."""

import numpy as np
import pytest

import cyops
from support import assert_same_bits, leaves

CONFIGS = {
    "lstm": (cyops.LSTM, {}),
    "lstm-stacked": (cyops.LSTM, {"num_layers": 3, "bias": False}),
    "lstm-both-ways": (cyops.LSTM, {"num_layers": 3, "bidirectional": True}),
    "lstm-projected": (cyops.LSTM, {"num_layers": 2, "proj_size": 2, "peepholes": True}),
    "lstm-reverse": (cyops.LSTM, {"reverse": True, "peepholes": True, "clip": 0.4}),
    "lstm-activations": (
        cyops.LSTM,
        {
            "bidirectional": True,
            "proj_size": 21,
            "activations": [
                ("HardSigmoid", 0.9, 0.4), "Softsign", ("ScaledTanh", 1.5, 0.7),
                "SIGMOID", ("Elu", 0.8), "softplus",
            ],
        },
    ),
    "gru": (cyops.GRU, {"num_layers": 2}),
    "gru-both-ways": (cyops.GRU, {"num_layers": 4, "bidirectional": True, "bias": False}),
    "gru-before": (cyops.GRU, {"num_layers": 2, "reset_after": False, "clip": 0.6}),
    "gru-activations": (
        cyops.GRU,
        {"bidirectional": True, "reset_after": False, "activations": ["HardSigmoid", "LeakyRelu"]},
    ),
    "rnn": (cyops.RNN, {"num_layers": 2}),
    "rnn-relu": (cyops.RNN, {"num_layers": 2, "bidirectional": True, "nonlinearity": "ReLU"}),
    "rnn-activations": (
        cyops.RNN,
        {"bidirectional": True, "activations": [("Affine", 0.5, 0.1), ("ThresholdedRelu", 0.1)]},
    ),
}  # fmt: skip
ONE_WAY = [n for n, (_, c) in CONFIGS.items() if not c.keys() & {"bidirectional", "reverse"}]

every_model = pytest.mark.parametrize("name", CONFIGS)
one_way_models = pytest.mark.parametrize("name", ONE_WAY)


def model(name, inputs=5, units=19, dtype=np.float32):
    kind, config = CONFIGS[name]
    return kind(inputs, units, **config, dtype=dtype, rng=0)


def map_state(function, state):
    return tuple(map(function, state)) if isinstance(state, tuple) else function(state)


def random_like(rng, state):
    return map_state(lambda part: rng.normal(size=part.shape).astype(part.dtype), state)


def random_input(rng, layer, lengths):
    """A ragged x and a state."""
    state = random_like(rng, layer.zero_state(len(lengths)))
    x = rng.normal(size=(sum(lengths), layer.config["input_size"]))
    return x.astype(leaves(state)[0].dtype), state


def both_passes(layer, x, lod, state, **options):
    """The results, and the gradients of half their sum of squares."""
    y, final, backward = layer.vjp(x, lod, state, **options)
    return y, final, backward(y, final)


def assert_same_in_chunks_and_frames(rng, layer):
    x, initial = random_input(rng, layer, [150])
    want = layer(x, None, initial)

    state, outputs = initial, []
    for chunk in np.split(x, [0, 1, 8, 8, 9, 16, 149]):
        y, state = layer(chunk, None, state)
        outputs.append(y)
    assert_same_bits((np.concatenate(outputs), state), want)

    outputs = [layer.step(frame[None], initial) for frame in x]
    assert_same_bits((np.concatenate(outputs), initial), want)
