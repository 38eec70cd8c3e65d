"""Linear and Conv1d: right answers, and the same bits. test_every_call.py has the shared rules."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_all_close,
    assert_close,
    assert_gradients,
    assert_same_bits,
    assert_same_on_any_threads,
)

import cyops
from cyops._activations import ACTIVATION_PARAMETERS

pytestmark = pytest.mark.kernels

DTYPES = [np.float32, np.float64]
convolutions = st.builds(
    cyops.Conv1d,
    st.sampled_from([1, 3, 16, 21]),
    st.sampled_from([1, 7, 16, 35]),
    st.integers(1, 5),
    stride=st.integers(1, 6),
    padding=st.tuples(st.integers(0, 7), st.integers(0, 7)),
    dilation=st.integers(1, 4),
    bias=st.booleans(),
    activation=st.sampled_from([None, "tanh"]),
    dtype=st.sampled_from(DTYPES),
    rng=st.just(0),
)
batches = st.lists(st.integers(0, 20) | st.just(230), max_size=6)


def noise(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def input_for(conv, lengths):
    return noise(sum(lengths), conv.config["in_channels"], dtype=conv.config["dtype"])


def torch_passes(conv, x, lengths, grad_y):
    """The outputs' lengths, y and the gradients, by PyTorch in float64, a sequence at a time."""
    torch = pytest.importorskip("torch")
    config = conv.config
    arrays = {"x": x, **conv.state_dict()}
    leaves = {
        k: torch.tensor(a, dtype=torch.float64, requires_grad=True) for k, a in arrays.items()
    }
    outputs = []
    for sequence in leaves["x"].split(lengths) if lengths else []:
        padded = torch.nn.functional.pad(sequence.T, np.resize(config["padding"], 2).tolist())
        outputs.append(torch.zeros(0, config["out_channels"]))
        if len(sequence) and padded.shape[1] > (config["kernel_size"] - 1) * config["dilation"]:
            options = (leaves.get("bias"), config["stride"], 0, config["dilation"])
            outputs[-1] = torch.conv1d(padded, leaves["weight"], *options).T
    y = torch.cat([torch.zeros(0, config["out_channels"]), *outputs])
    y = y.tanh() if config["activation"] else y
    ((y * torch.tensor(grad_y)).sum() + 0 * sum(a.sum() for a in leaves.values())).backward()
    return [*map(len, outputs)], y.detach().numpy(), [a.grad.numpy() for a in leaves.values()]


@given(convolutions, batches)
def test_conv1d_agrees_with_pytorch(conv, lengths):
    x = input_for(conv, lengths)
    y, lod, backward = conv.vjp(x, lengths)
    grad_y = noise(*y.shape, dtype=y.dtype)
    want_lengths, *want = torch_passes(conv, x, lengths, grad_y)
    assert lod == cyops.LoD(want_lengths)
    assert_all_close((y, backward(grad_y)), want)
    assert_same_bits(conv(x, lengths)[0], y)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 11, "stride": 2, "padding": 5},
        {"kernel_size": 4, "dilation": 3, "padding": "same"},
        {"kernel_size": 3, "padding": "valid", "bias": False},
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_pytorch_convolution_carries_over_with_its_own_attributes(options):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"conv": torch.nn.Conv1d(80, 203, **options)})
    own = {name: getattr(model.conv, name) for name in ("stride", "padding", "dilation")}
    conv = cyops.Conv1d.from_torch(model.state_dict(), prefix="conv", activation="ReLU", **own)
    x = torch.tensor(noise(3, 250, 80), requires_grad=True)
    want = model.conv(x.mT).mT.relu()
    want.square().sum().backward()
    y, lod, backward = conv.vjp(x.detach(), batch_first=True)
    assert lod is None
    gradients = [leaf.grad for leaf in (x, *model.parameters())]
    assert_all_close((y, backward(2 * y)), (want.detach(), gradients))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(5,), (0, 5), (2, 0, 5), (7, 1), (2, 3, 4, 33), (300, 1100), (9, 1024)]
)
@pytest.mark.parametrize("outputs", [1, 29, 401])
def test_linear_agrees_with_pytorch(shape, outputs, dtype):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x = torch.tensor(noise(*shape, dtype=dtype), requires_grad=True)
    module = torch.nn.Linear(shape[-1], outputs, bias=outputs > 1, dtype=x.dtype)
    want = module(x)
    want.square().sum().backward()
    linear = cyops.Linear.from_torch(module.state_dict())
    y, backward = linear.vjp(x.detach())
    assert y.dtype == dtype
    gradients = [leaf.grad for leaf in (x, *module.parameters())]
    assert_all_close((y, backward(2 * y)), (want.detach(), gradients))
    assert_same_bits(linear(x.detach()), y)


@pytest.mark.parametrize("activation", [*ACTIVATION_PARAMETERS, ("hardsigmoid", 0.4, 0.3)])
def test_every_activation_is_the_recurrent_layers_and_has_its_slope(activation):
    linear = cyops.Linear(3, 9, activation=activation, dtype=np.float64, rng=0)
    x, grad_y = 3 * noise(4, 3, dtype=np.float64), noise(4, 9, dtype=np.float64)
    weights = linear.state_dict()
    rnn = cyops.RNN(3, 9, activations=[activation], dtype=np.float64)
    zeros = {name: 0 * w for name, w in rnn.state_dict().items()}
    rnn.load_state_dict(zeros | {f"{name}_ih_l0": w for name, w in weights.items()})
    y, backward = linear.vjp(x)
    assert_close(y, rnn(x)[0])

    def call():
        linear.load_state_dict(weights)
        return linear(x)

    assert_gradients(call, grad_y, (x, weights), backward(grad_y))


@given(convolutions, batches)
def test_a_sequence_has_the_same_bits_alone(conv, lengths):
    x = input_for(conv, lengths)
    y, lod, backward = conv.vjp(x, lengths)
    parts = cyops.unpack(x, lengths), cyops.unpack(y, lod), cyops.unpack(backward(y).x, lengths)
    for sequence, *want in zip(*parts, strict=True):
        alone, no_lod, backward_alone = conv.vjp(sequence)
        assert no_lod is None
        assert_same_bits([alone, backward_alone(alone).x], want)


@given(convolutions, batches, st.booleans())
def test_padded_input_has_the_bits_of_ragged_and_its_padding_is_not_read(conv, lengths, first):
    x, form = input_for(conv, lengths), {"batch_first": first}
    y, lod, backward = conv.vjp(x, lengths)
    padded = cyops.pad(x, lengths, value=np.nan, **form)
    got, got_lod, padded_backward = conv.vjp(padded, lengths, **form)
    assert got_lod == lod
    assert_same_bits([got, conv(padded, lengths, **form)[0]], [cyops.pad(y, lod, **form)] * 2)
    with np.errstate(all="raise"):
        gradients = padded_backward(cyops.pad(y, lod, value=np.inf, **form))
    want = backward(y)
    assert_same_bits(gradients, (cyops.pad(want.x, lengths, **form), want.weights))


@given(convolutions, st.lists(st.lists(st.integers(0, 9), max_size=7), min_size=2, max_size=2))
def test_a_stream_has_the_bits_of_one_call_and_holds_no_row_back(conv, sequences):
    stream = conv.stream()
    before = np.resize(conv.config["padding"], 2)[0]
    open_ended = cyops.Conv1d(**conv.config | {"padding": (before, 0)})
    for cuts in sequences:
        x, parts = input_for(conv, cuts), []
        for start, stop in itertools.pairwise(np.cumsum([0, *cuts])):
            piece = x[start:stop].copy()
            parts.append(stream.push(piece))
            piece[...] = np.nan
            assert sum(map(len, parts)) == len(open_ended(x[:stop])[0])
        stream = pickle.loads(pickle.dumps(stream))
        assert_same_bits(np.concatenate([*parts, stream.flush()]), conv(x)[0])


@pytest.mark.parametrize("weight_dtype", [None, "int8", "int16"])
@pytest.mark.integers
def test_a_row_has_the_same_bits_whatever_the_others_hold(weight_dtype):
    linear = cyops.Linear(600, 203, activation="sigmoid", weight_dtype=weight_dtype, rng=0)
    x = noise(200, 600)
    want = linear(x)
    assert_same_bits([linear(row) for row in x], list(want))
    x[::2] *= 1e6
    x[0, 0] = np.nan
    for rows in (2, 7, 13, 200):
        assert_same_bits(linear(x[:rows])[1::2], want[1:rows:2])
    assert np.isnan(linear(x)[0]).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("inputs", [16, 37, 515])
@pytest.mark.parametrize(("outputs", "bias"), [(1, True), (2, False), (3, True)])
def test_few_outputs_have_the_same_bits_on_many_rows_as_on_one(inputs, outputs, bias, dtype):
    linear = cyops.Linear(inputs, outputs, bias=bias, activation="tanh", dtype=dtype, rng=0)
    x = noise(101, inputs)
    assert_same_bits([linear(row) for row in x], list(linear(x)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(1, 1100, 1001), (100, 301, 203), (3000, 100, 29)])
def test_linear_has_the_same_bits_on_any_threads(sizes, dtype):
    linear, x = cyops.Linear(*sizes[1:], activation="elu", dtype=dtype, rng=0), noise(*sizes[:2])
    y, backward = linear.vjp(x)
    assert_same_on_any_threads(lambda: linear(x))
    assert_same_on_any_threads(lambda: backward(y))


@pytest.mark.parametrize("weight_dtype", ["int8", "int16"])
@pytest.mark.parametrize("sizes", [(1, 2100, 2001), (800, 301, 203), (6000, 100, 29)])
@pytest.mark.integers
def test_a_quantised_linear_has_the_same_bits_on_any_threads(sizes, weight_dtype):
    linear = cyops.Linear(*sizes[1:], activation="elu", weight_dtype=weight_dtype, rng=0)
    x = noise(*sizes[:2])
    assert_same_on_any_threads(lambda: linear(x))


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((41, 70, 7), {"stride": 2, "padding": 3}),
        ((1, 64, 801), {"stride": 10, "padding": 400}),  # raw audio, and windows of several passes
        ((90, 70, 6), {"stride": 3, "padding": (40, 9), "dilation": 4}),
    ],
)
def test_conv1d_has_the_same_bits_on_any_threads(sizes, options):
    conv = cyops.Conv1d(*sizes, **options, activation="relu", rng=0)
    lengths = [500, 0, 1, 77, 0, 0, 900, *[3] * 100]
    x = input_for(conv, lengths)
    y, _, backward = conv.vjp(x, lengths)
    assert_same_on_any_threads(lambda: conv(x, lengths)[0])
    assert_same_on_any_threads(lambda: backward(y))
    alone, _, backward_alone = conv.vjp(x[578:1478])
    assert_same_bits(backward_alone(alone).x, backward(y).x[578:1478])


@pytest.mark.parametrize(("sizes", "stride"), [((1, 9, 801), 10), ((100, 5, 5), 1)])
def test_a_long_window_agrees_with_pytorch(sizes, stride):
    conv, lengths = cyops.Conv1d(*sizes, stride=stride, padding=7, rng=0), [2000, 3, 900]
    x = input_for(conv, lengths)
    y, _, backward = conv.vjp(x, lengths)
    _, *want = torch_passes(conv, x, lengths, y)
    assert_all_close([y, backward(y)], want)


@pytest.mark.integers
@pytest.mark.parametrize(("dtype", "bound"), [("int8", 0.03), (np.int16, 2e-4)])
def test_a_quantised_linear_is_near_the_float_one(dtype, bound):
    linear = cyops.Linear(333, 77, activation="tanh", dtype=np.float64, rng=0)
    before, small, x = linear.state_dict(), linear.quantize(dtype), noise(50, 333)
    got, want = small(x), linear(x)
    assert got.dtype == np.float32
    assert 0 < np.linalg.norm(got - want) < bound * np.linalg.norm(want)
    assert_same_bits(linear.state_dict(), before)
    with pytest.raises(ValueError, match="train the float layer"):
        small.vjp(x)


def test_the_largest_stride_and_dilation_touch_only_their_own_rows():
    most = 2**31 - 1
    conv = cyops.Conv1d(2, 3, 3, stride=most, dilation=most, padding=most, rng=0)
    x = noise(9, 4, 2)
    y, _, backward = conv.vjp(x)
    weights = conv.state_dict()
    assert_close(y, x[:1] @ weights["weight"][:, :, 1].T + weights["bias"])
    grad_x = backward(y).x
    assert_close(grad_x[0], y[0] @ weights["weight"][:, :, 1])
    assert not grad_x[1:].any()
