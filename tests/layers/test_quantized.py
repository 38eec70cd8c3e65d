"""Layers in int8 and int16: their results, and the rules of `quantize`."""

import numpy as np
import pytest
from support import AWKWARD, assert_same_bits, assert_same_on_any_threads, leaves, run_python
from support.memory import measures_growth
from support.models import (
    CONFIGS,
    assert_same_in_chunks_and_frames,
    every_model,
    map_state,
    model,
    one_way_models,
    random_input,
)

import cyops
from cyops._kernels import AVAILABLE_ISAS, INTEGER_VARIANTS
from cyops._quantized import quantize

pytestmark = [pytest.mark.kernels, pytest.mark.integers]
both_dtypes = pytest.mark.parametrize("dtype", ["int8", "int16"])
every_kind = pytest.mark.parametrize("kind", [cyops.LSTM, cyops.GRU, cyops.RNN])
every_wiring = pytest.mark.parametrize(
    "name", ["lstm-both-ways", "lstm-projected", "gru", "gru-before", "rnn"]
)
BOUNDS = {"int8": 0.04, "int16": 0.0005}  # on the relative error, as for the published models


def narrow(name, dtype, *sizes):
    return model(name, *sizes).quantize(dtype, input_dtype=dtype)


def relative_error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@every_model
@both_dtypes
@pytest.mark.parametrize("input_dtype", ["int8", "int16", "float32"])
def test_results_are_near_the_float_layers(rng, name, dtype, input_dtype):
    layer, lengths = model(name, 37, 45), [7, 0, 12, 1, 12, 3, 9, 2]
    if name == "rnn-activations":  # across a jump, no rounding is small: put its threshold at 0
        activations = [("Affine", 0.5, 0.1), ("ThresholdedRelu", 0)]
        layer = cyops.RNN(**layer.config | {"activations": activations}, rng=0)
    x, state = random_input(rng, layer, lengths)
    got = layer.quantize(dtype, input_dtype=input_dtype)(x, lengths, state)
    bound = max(BOUNDS[dtype], BOUNDS.get(input_dtype, 0))
    for a, b in zip(leaves(got), leaves(layer(x, lengths, state)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, np.float32)
        assert 0 < relative_error(a, b) < bound


@every_wiring
@both_dtypes
@pytest.mark.parametrize("sizes", [(1, 1), (2, 3), (16, 8), (17, 33), (2100, 5)], ids=str)
def test_odd_sizes_are_near_the_float_layers(rng, name, dtype, sizes):
    layer, lengths = model(name, *sizes), [4] * 13
    x, state = random_input(rng, layer, lengths)
    x /= sizes[0] ** 0.5
    got = narrow(name, dtype, *sizes)(x, lengths, state)[0]
    assert relative_error(got, layer(x, lengths, state)[0]) < BOUNDS[dtype]


def test_a_wider_input_product_keeps_small_features(rng):
    layer, x = cyops.GRU(40, 32, rng=0), rng.normal(size=(50, 40))
    weights = layer.state_dict()
    weights["weight_ih_l0"][:, 1] = -weights["weight_ih_l0"][:, 0]
    layer.load_state_dict(weights)
    x[:, :2] = 100  # large features that cancel
    default, throughout = (
        relative_error(layer.quantize("int8", input_dtype=inputs)(x)[0], layer(x)[0])
        for inputs in (None, "int8")
    )
    assert default < BOUNDS["int8"] < throughout


@pytest.mark.parametrize("decades", [2.5, 6])
@pytest.mark.parametrize(("dtype", "bound"), [("int8", 0.02), ("int16", 2e-4)])
def test_large_weights_may_make_up_for_small_features(rng, dtype, bound, decades):
    sizes = rng.permutation(np.logspace(-decades / 2, decades / 2, 45))
    x = rng.normal(size=(50, 45)) * sizes
    linear, gru = cyops.Linear(45, 32, rng=0), cyops.GRU(45, 32, bidirectional=True, rng=0)
    for layer in linear, gru:
        weights = layer.state_dict()
        layer.load_state_dict({n: w / sizes if 45 in w.shape else w for n, w in weights.items()})
    assert relative_error(linear.quantize(dtype)(x), linear(x)) < bound
    assert relative_error(gru.quantize(dtype, input_dtype=dtype)(x)[0], gru(x)[0]) < bound


@pytest.mark.parametrize("decades", [0, 3])
@pytest.mark.parametrize("columns", [1, 4, 64])
def test_one_outputs_large_weights_do_not_harm_the_others(rng, columns, decades):
    sizes = np.logspace(0, decades, 64)
    weight, x = rng.normal(size=(16, 64)) / sizes, rng.normal(size=(99, 64)) * sizes
    weight[0, :columns] *= 1e4
    linear = cyops.Linear(64, 16, bias=False)
    linear.load_state_dict({"weight": weight})
    assert relative_error(linear.quantize("int8")(x)[:, 1:], linear(x)[:, 1:]) < 0.025


@pytest.mark.parametrize("outputs", [1, 2, 40])
def test_columns_within_a_factor_of_eight_get_no_factors(rng, outputs):
    linear = cyops.Linear(30, outputs, bias=False, weight_dtype="int8")
    weight = np.float32(rng.choice([-1, 1], (outputs, 30)) * np.linspace(1, 8, 30))
    weight[:, 7] = 0
    linear.load_state_dict({"weight": weight})
    assert_same_bits(linear._weights()["weight"], quantize(weight, "int8"))


@one_way_models
@both_dtypes
def test_chunks_and_frames_have_the_bits_of_one_call(rng, name, dtype):
    assert_same_in_chunks_and_frames(rng, narrow(name, dtype, 21, 70))


@one_way_models
@both_dtypes
def test_a_step_of_some_streams_has_the_bits_of_a_call(rng, name, dtype):
    layer, streams = narrow(name, dtype), [7, 0, 3]
    x, state = random_input(rng, layer, [1] * 9)
    y, final = layer(x, [1] * 9, state)
    want = map_state(np.copy, state)
    for part, new in zip(leaves(want), leaves(final), strict=True):
        part[:, streams] = new[:, streams]
    assert_same_bits((layer.step(x[streams], state, streams=streams), state), (y[streams], want))


@every_model
@both_dtypes
def test_same_bits_in_any_batch(rng, name, dtype):
    layer, lengths = narrow(name, dtype), rng.integers(0, 6, 140)
    x, state = random_input(rng, layer, lengths)
    x *= 10.0 ** rng.integers(-3, 3, (len(x), 1))
    for part in leaves(state):
        part[:, ::2] = 0  # alone, such a sequence skips its first recurrent product
    sequences = cyops.unpack(x, lengths)

    def run(chosen):
        part, lod = cyops.pack([sequences[n] for n in chosen])
        y, final = layer(part, lod, map_state(lambda s: s[:, chosen], state))
        states = np.concatenate(leaves(final), axis=2).swapaxes(0, 1)
        return list(zip(cyops.unpack(y, lod), states, strict=True))

    want = run(np.arange(140))
    for chosen in np.split(rng.permutation(140)[:40], [1, 2, 3, 4, 6, 9, 13, 18, 25]):
        assert_same_bits(run(chosen), [want[n] for n in chosen])


@every_model
@both_dtypes
@pytest.mark.parametrize("lengths", [[2, 5, 0, 3], [30] * 11], ids=len)
def test_same_bits_in_any_layout(rng, name, dtype, lengths):
    layer = narrow(name, dtype)
    x, state = random_input(rng, layer, lengths)
    y, final = layer(x, lengths, state)
    for batch_first in (False, True):
        padded = cyops.pad(x, lengths, batch_first=batch_first, value=np.nan)
        got = layer(padded, lengths, state, batch_first=batch_first)
        assert_same_bits(got, (cyops.pad(y, lengths, batch_first=batch_first), final))


@both_dtypes
@pytest.mark.parametrize("hold", [*AWKWARD.values(), np.float64, np.ndarray.tolist])
def test_same_bits_however_the_input_is_held(rng, dtype, hold):
    layer = narrow("lstm", dtype)
    x, state = random_input(rng, layer, [3, 2])
    assert_same_bits(layer(hold(x), [3, 2], map_state(hold, state)), layer(x, [3, 2], state))


@pytest.mark.parametrize("name", ["lstm", "lstm-activations", "gru", "gru-activations", "rnn"])
@both_dtypes
def test_same_bits_on_any_threads(rng, name, dtype):
    layer = narrow(name, dtype, 30, 400)
    for batch, longest in [(1, 80), (3, 30), (150, 3)]:
        lengths = rng.integers(longest // 2, longest, batch)
        x, state = random_input(rng, layer, lengths)
        assert_same_on_any_threads(lambda: layer(x, lengths, state))  # noqa: B023


@every_model
@both_dtypes
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_stay_in_their_sequence(rng, name, dtype, poison):
    layer, lengths = narrow(name, dtype), [4, 6, 5]
    x, state = random_input(rng, layer, lengths)

    def others(y, final):
        return y[:4], y[10:], [part[:, [0, 2]] for part in leaves(final)]

    want = others(*layer(x, lengths, state))
    spoilt = x.copy()
    spoilt[6, 1] = poison
    y, final = layer(spoilt, lengths, state)
    assert np.isnan(y[6]).all()
    assert_same_bits(others(y, final), want)

    leaves(state)[0][0, 1, -1] = poison
    y, final = layer(x, lengths, state)
    assert np.isnan(y[4:10]).any(axis=1).all()
    assert_same_bits(others(y, final), want)


@every_kind
@both_dtypes
def test_zero_weights_and_zero_input_give_zeros(kind, dtype):
    layer = kind(3, 4, bias=False, weight_dtype=dtype, input_dtype=dtype, rng=0)
    assert not layer(np.zeros((2, 3)))[0].any()
    layer.load_state_dict({name: 0 * array for name, array in layer.state_dict().items()})
    assert not layer(np.ones((2, 3)))[0].any()
    assert not any(map(np.any, layer.state_dict().values()))


@every_model
@pytest.mark.parametrize(("dtype", "wider"), [("int8", "int16"), ("int16", "float32")])
def test_config_and_repr_rebuild_the_layer(rng, name, dtype, wider):
    layer = model(name)
    small = layer.quantize(dtype)
    assert type(small) is type(layer)
    assert not layer.config.keys() & {"weight_dtype", "input_dtype"}
    assert "weight_dtype" not in repr(layer)
    assert small.config == layer.config | {"weight_dtype": dtype, "input_dtype": wider}
    assert eval(repr(small), vars(cyops)).config == small.config

    rebuilt = type(small)(**small.config)
    rebuilt.load_state_dict(layer.state_dict())
    x, state = random_input(rng, layer, [3, 2])
    assert_same_bits(rebuilt(x, [3, 2], state), small(x, [3, 2], state))


@every_model
def test_a_constructor_quantises_the_weights_that_it_draws(name):
    kind, config = CONFIGS[name]
    built = kind(5, 19, **config, weight_dtype=np.int8, input_dtype=np.float32, rng=0)
    want = model(name, dtype=np.float32).quantize("int8", input_dtype="float32")
    assert built.config == want.config
    assert_same_bits(built.state_dict(), want.state_dict())


@pytest.mark.parametrize("spelling", ["int8", "INT8", "i1", np.int8, np.dtype("int8")])
def test_a_dtype_is_a_name_or_a_numpy_type(spelling):
    config = model("rnn").quantize(spelling, input_dtype=spelling).config
    assert (config["weight_dtype"], config["input_dtype"]) == ("int8", "int8")


@pytest.mark.parametrize(
    ("value", "error"),
    [
        *[(name, ValueError) for name in ("uint8", "int4", "float16", "", "B", "H", "i1,i1", "(")],
        (np.int32, ValueError),
        (int, ValueError),
        (8, TypeError),
        (True, TypeError),
    ],
)
def test_a_bad_dtype_is_named(value, error):
    with pytest.raises(error, match=r"^dtype must be one of int8, int16, got"):
        model("rnn").quantize(value)
    with pytest.raises(error, match=r"^input_dtype must be one of int8, int16, float32, got"):
        model("rnn").quantize("int8", input_dtype=value)
    with pytest.raises(error, match=r"^weight_dtype must be one of int8, int16, got"):
        cyops.GRU(2, 3, weight_dtype=value)


def test_options_that_do_not_go_together():
    with pytest.raises(TypeError, match="dtype must be one of int8, int16, got None"):
        model("rnn").quantize(None)
    with pytest.raises(ValueError, match="dtype must be one of int8, int16, got 'float32'"):
        model("rnn").quantize("float32")
    with pytest.raises(ValueError, match="input_dtype must be None without a weight_dtype"):
        cyops.GRU(2, 3, input_dtype="int8")
    with pytest.raises(ValueError, match="dtype must be float32 for a quantised layer"):
        cyops.GRU(2, 3, weight_dtype="int8", dtype=np.float64)


@both_dtypes
def test_a_float64_layer_gives_a_float32_one_and_is_untouched(rng, dtype):
    layer = model("lstm-projected", dtype=np.float64)
    x, state = random_input(rng, layer, [4])
    before = layer.state_dict(), layer(x, None, state)
    small = layer.quantize(dtype)
    assert_same_bits((layer.state_dict(), layer(x, None, state)), before)
    assert (layer.config["dtype"], small.config["dtype"]) == ("float64", "float32")
    assert_same_bits(small(x, None, state), model("lstm-projected").quantize(dtype)(x, None, state))
    arrays = leaves((small(x), small.zero_state(1), small.state_dict()))
    assert {array.dtype.name for array in arrays} == {"float32"}


def test_a_subclass_keeps_its_class_and_attributes():
    class Tagger(cyops.GRU):
        def __init__(self, tags):
            super().__init__(4, len(tags))
            self.tags = tags

    layer = Tagger("abc")
    small = layer.quantize("int8")
    assert (type(small), small.tags) == (Tagger, "abc")
    small.tags = "xyz"
    assert layer.tags == "abc"


@every_model
@pytest.mark.parametrize(("dtype", "steps"), [("int8", 30), ("int16", 5000)])
def test_state_dict_gives_dequantised_copies(name, dtype, steps):
    small, want = narrow(name, dtype), model(name).state_dict()
    for array in small.state_dict().values():
        array.fill(np.nan)
    got = small.state_dict()
    assert list(got) == list(want)
    for key, array in got.items():
        assert (array.shape, array.dtype) == (want[key].shape, np.float32)
        error = np.abs(array - want[key]).max()
        assert 0 < error <= np.abs(array).max() / steps / 2 if array.ndim == 2 else error == 0


@every_wiring
@both_dtypes
def test_load_state_dict_quantises_anew(rng, name, dtype):
    small, other = narrow(name, dtype), model(name)
    weights = {key: rng.normal(0, 0.2, array.shape) for key, array in other.state_dict().items()}
    other.load_state_dict(weights)
    small.load_state_dict(weights)
    x, _ = random_input(rng, small, [5])
    assert_same_bits(small(x), other.quantize(dtype, input_dtype=dtype)(x))

    once = small.state_dict()
    small.load_state_dict(once)
    for key, array in small.state_dict().items():
        np.testing.assert_allclose(array, once[key], rtol=3e-7)


@both_dtypes
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e39])
@pytest.mark.parametrize("key", model("lstm-projected").state_dict())
def test_weights_that_are_not_finite_are_refused_and_nothing_is_lost(dtype, value, key):
    layer = model("lstm-projected", dtype=np.float64)
    small, weights = layer.quantize(dtype), layer.state_dict()
    before = small.state_dict()
    weights[key].flat[-1] = value
    layer.load_state_dict(weights)
    with pytest.raises(ValueError, match=f"{key} must be finite"):
        layer.quantize(dtype)
    with pytest.raises(ValueError, match=f"{key} must be finite"):
        small.load_state_dict(weights)
    assert_same_bits(small.state_dict(), before)


@both_dtypes
def test_the_largest_weights_stay_finite(rng, dtype):
    layer = cyops.RNN(9, 200, weight_dtype=dtype, input_dtype=dtype)
    weight = rng.uniform(-1, 1, (200, 9)) * np.finfo(np.float32).max
    weight[:, 0] = np.finfo(np.float32).max
    layer.load_state_dict(layer.state_dict() | {"weight_ih_l0": weight})
    assert relative_error(layer.state_dict()["weight_ih_l0"], weight) < BOUNDS[dtype]


@every_kind
@both_dtypes
def test_vjp_says_to_train_the_float_layer(kind, dtype):
    with pytest.raises(ValueError, match=f"got {dtype}: train the float layer"):
        kind(2, 3).quantize(dtype).vjp(np.ones((1, 2)))


@measures_growth
@pytest.mark.slow
def test_no_float_copy_stays_in_memory():
    code = """
        import numpy as np, cyops
        from support.memory import growth

        source, kept = cyops.LSTM(256, 256, rng=0), []

        def size(make):
            def work():
                kept.append(make())
                kept[-1](np.ones((1, 256)))

            return growth(work, 3, 12)

        small = size(lambda: source.quantize("int8", input_dtype="int8"))
        print(small / size(lambda: cyops.LSTM(256, 256)))"""
    # glibc then gives large temporaries back, and leaves no holes between the layers.
    assert 0.2 < float(run_python(code, MALLOC_MMAP_THRESHOLD_="65536").stdout) < 0.29


@pytest.mark.parametrize("variant", sorted({*INTEGER_VARIANTS} & {*AVAILABLE_ISAS}))
def test_faster_integer_instructions_change_no_bit(variant):
    code = """
        import hashlib, numpy as np, cyops
        x, digest = np.random.default_rng(0).normal(size=(90, 150)), hashlib.sha256()
        for dtype in ("int8", "int16"):
            for layer in (cyops.LSTM(150, 70, 2, rng=0), cyops.GRU(150, 5, rng=0)):
                digest.update(layer.quantize(dtype, input_dtype=dtype)(x, [50, 33, 7])[0])
        print(digest.hexdigest())
    """
    got, want = [run_python(code, CYOPS_ISA=isa) for isa in (variant, INTEGER_VARIANTS[variant])]
    assert got.stdout == want.stdout
