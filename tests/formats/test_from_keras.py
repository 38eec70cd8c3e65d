import json
import os

import numpy as np
import pytest
from support import assert_all_close, assert_close, leaves

import cyops

os.environ["KERAS_BACKEND"] = "torch"
pytest.importorskip("torch")
keras = pytest.importorskip("keras", minversion="3")

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # within Keras

KINDS = {"LSTM": cyops.LSTM, "GRU": cyops.GRU, "SimpleRNN": cyops.RNN}
EVERYTHING = {"return_sequences": True, "return_state": True}
X = np.random.default_rng(1).normal(size=(3, 5, 4)).astype(np.float32)
every_kind = pytest.mark.parametrize("kind", KINDS)


def built(layer):
    """With random weights, since Keras starts the biases at zero."""
    layer.build(X.shape)
    rng = np.random.default_rng(0)
    layer.set_weights([rng.uniform(-0.5, 0.5, w.shape) for w in layer.get_weights()])
    return layer


def imported(kind, layer, **changes):
    config = json.loads(json.dumps(layer.get_config())) | changes
    return KINDS[kind].from_keras(layer.get_weights(), keras_version=keras.__version__, **config)


def assert_agrees(kind, layer):
    """The outputs and the final states, which Keras lists by direction and then h before c."""
    y, *states = (part.detach().numpy() for part in built(layer)(X))
    got, final = imported(kind, layer)(X, batch_first=True)
    assert_close(got, y[:, ::-1] if getattr(layer, "go_backwards", False) else y)
    assert_all_close([part for cell in zip(*leaves(final), strict=True) for part in cell], states)


@every_kind
@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize("way", ["forwards", "backwards", "both"])
def test_layers_agree(kind, use_bias, way):
    layer = getattr(keras.layers, kind)(
        6, use_bias=use_bias, go_backwards=way == "backwards", dropout=0.5, **EVERYTHING
    )
    assert_agrees(kind, keras.layers.Bidirectional(layer) if way == "both" else layer)


@every_kind
@pytest.mark.parametrize(
    "name",
    [
        "sigmoid", "tanh", "relu", "linear", "softsign", "softplus", "elu", "leaky_relu",
        "hard_sigmoid", "sparse_sigmoid", None,
    ],
)  # fmt: skip
def test_activations_agree(kind, name):
    for option in ["activation", "recurrent_activation"][: 1 if kind == "SimpleRNN" else 2]:
        assert_agrees(kind, getattr(keras.layers, kind)(6, **{option: name}, **EVERYTHING))


@pytest.mark.parametrize("reset_after", [False, True])
@pytest.mark.parametrize("use_bias", [False, True])
def test_both_gru_formulas_agree_and_the_bias_tells_them_apart(reset_after, use_bias):
    layer = keras.layers.GRU(6, reset_after=reset_after, use_bias=use_bias, **EVERYTHING)
    assert_agrees("GRU", layer)
    if use_bias:
        assert cyops.GRU.from_keras(layer.get_weights()).config["reset_after"] == reset_after
    else:
        with pytest.raises(ValueError, match="reset_after must be given"):
            cyops.GRU.from_keras(layer.get_weights())


@every_kind
def test_cells_and_unlike_directions_agree(kind):
    cell = getattr(keras.layers, kind + "Cell")
    forward = keras.layers.RNN(cell(6, activation="softsign"), **EVERYTHING)
    assert_agrees(kind, forward)
    assert imported(kind, forward.cell).config == imported(kind, forward).config
    backward = getattr(keras.layers, kind)(6, activation="elu", go_backwards=True, **EVERYTHING)
    assert_agrees(kind, keras.layers.Bidirectional(forward, backward_layer=backward))


@pytest.mark.parametrize(
    ("policy", "dtype"),
    [
        ("float64",) * 2,
        ("float16", "float32"),
        ("bfloat16", "float32"),
        ("mixed_float16", "float32"),
    ],
)
def test_dtype_follows_the_weights(policy, dtype):
    source = keras.layers.SimpleRNN(6, dtype=policy, recurrent_initializer="uniform")
    source.build(X.shape)
    layer = imported("SimpleRNN", source)
    assert layer.config["dtype"] == dtype
    want = source.get_weights()[0].T.astype(dtype)
    np.testing.assert_array_equal(layer.state_dict()["weight_ih_l0"], want)


def test_keras_2_config_and_its_hard_sigmoid():
    def old_hard_sigmoid(v):
        return keras.ops.clip(0.2 * v + 0.5, 0, 1)

    inner = keras.layers.LSTM(6, recurrent_activation=old_hard_sigmoid, return_sequences=True)
    keras.saving.get_custom_objects()["old_hard_sigmoid"] = old_hard_sigmoid
    source = built(keras.layers.Bidirectional(inner))
    options = {
        "name": "lstm_1", "trainable": True, "dtype": "float32", "units": 6, "time_major": False,
        "activation": "tanh", "recurrent_activation": "hard_sigmoid", "implementation": 1,
        "go_backwards": False, "kernel_initializer": {"class_name": "VarianceScaling"},
    }  # fmt: skip
    config = {
        "batch_input_shape": [None, 5, 4],
        "merge_mode": "concat",
        "layer": {"class_name": "LSTM", "config": options},
    }
    layer = cyops.LSTM.from_keras(source.get_weights(), keras_version=2, **config)
    assert_close(layer(X, batch_first=True)[0], source(X).detach())
    with pytest.raises(ValueError, match="keras_version must be 2 or 3, as recurrent_activation"):
        cyops.LSTM.from_keras(source.get_weights(), **config)
    with pytest.raises(ValueError, match="recurrent_activation must be a built-in"):
        imported("LSTM", source)


@pytest.mark.parametrize("both_ways", [False, True])
def test_time_major_warns_how_to_call_the_layer(both_ways):
    source = keras.layers.GRU(6, return_sequences=True)
    source = built(keras.layers.Bidirectional(source) if both_ways else source)
    config = source.get_config()
    (config["layer"]["config"] if both_ways else config)["time_major"] = True
    with pytest.warns(UserWarning, match="time_major=True.* without batch_first") as caught:
        layer = cyops.GRU.from_keras(source.get_weights(), **config)
    assert [w.filename for w in caught if w.category is UserWarning] == [__file__]
    assert_close(layer(X.swapaxes(0, 1))[0].swapaxes(0, 1), source(X).detach())


@pytest.mark.parametrize("place", ["layer", "backward_layer", "cell"])
def test_a_subclass_with_the_name_of_its_base_is_refused(place):
    layers = keras.layers
    base = layers.LSTMCell if place == "cell" else layers.LSTM
    own = type(base.__name__, (base,), {"__module__": __name__})
    keras.saving.register_keras_serializable("own")(own)
    source = {
        "layer": lambda: layers.Bidirectional(own(6)),
        "backward_layer": lambda: layers.Bidirectional(
            layers.LSTM(6), backward_layer=own(6, go_backwards=True)
        ),
        "cell": lambda: layers.RNN(own(6)),
    }[place]()
    with pytest.raises(ValueError, match=f"^{place} must be Keras's own LSTM.* from {__name__}"):
        imported("LSTM", built(source))


def test_a_frozen_forward_layer_keeps_its_place_in_the_manuals_recipe():
    source = built(keras.layers.Bidirectional(keras.layers.GRU(6, return_sequences=True)))
    source.forward_layer.trainable = False
    by_direction = source.forward_layer.get_weights() + source.backward_layer.get_weights()
    for weights in (source.get_weights(), by_direction):
        layer = cyops.GRU.from_keras(weights, **source.get_config())
        assert_close(layer(X, batch_first=True)[0], source(X).detach())


def test_merge_modes():
    inner = keras.layers.GRU(6, return_sequences=True)
    source = built(keras.layers.Bidirectional(inner, merge_mode=None))
    halves = np.split(imported("GRU", source)(X, batch_first=True)[0], 2, axis=-1)
    assert_all_close(halves, [half.detach() for half in source(X)])
    for mode in ("sum", "mul", "ave"):
        with pytest.raises(ValueError, match=f"merge_mode .* got '{mode}'"):
            imported("GRU", source, merge_mode=mode)


def nested(class_name="LSTM", **config):
    return {"class_name": class_name, "config": config}


ONE = [(4, 24), (6, 24), (24,)]


@pytest.mark.parametrize(
    ("shapes", "config", "message"),
    [
        ([*ONE[:2], (48,)], {}, r"CuDNNLSTM's, of 8 \* units"),
        ([(4, 18), (6, 18), (2, 18)], {}, r"recurrent_kernel must have shape \(units, 4 \* units"),
        ([], {}, "got 0 arrays"),
        (ONE * 2, {}, "got 6 arrays for one direction"),
        (ONE, {"layer": nested()}, "got 3 arrays for two directions"),
        (ONE, {"use_bias": False}, "use_bias is False"),
        (ONE[:2], {"use_bias": True}, "use_bias is True"),
        (ONE, {"units": 5}, r"recurrent_kernel must have shape .*\(5, 20\)"),
        (ONE, {"activation": "gelu"}, "activation must be one of .* got 'gelu'"),
        (ONE, {"reset_after": True}, "reset_after"),
        (ONE, {"keras_version": 1}, "keras_version must be 2 or 3, got 1"),
        (ONE, {"cell": nested("PeepholeLSTMCell")}, "got PeepholeLSTMCell"),
        (ONE * 2, {"layer": nested("GRU")}, "layer must be LSTM, got GRU"),
        (ONE * 2, {"layer": nested(go_backwards=True)}, "go_backwards must be False"),
        ([*ONE, (4, 8), (2, 8), (8,)], {"layer": nested()}, "backward_layer must match"),
    ],
)
def test_what_cannot_be_honoured_is_named(shapes, config, message):
    with pytest.raises(ValueError, match=message):
        cyops.LSTM.from_keras([np.zeros(shape) for shape in shapes], **config)
