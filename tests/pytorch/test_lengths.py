"""`lengths` gives what packing, running and padding give, wherever the modules run."""

import io
import re
from functools import partial

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from support.torch_models import (
    LENGTHS,
    TRACERS,
    assert_match,
    both_dtypes,
    both_passes,
    every_module,
    modules,
    random_input,
    tensors,
    wavy_loss,
)
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import (
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
    pad_sequence,
)
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import cyops.torch

pytestmark = pytest.mark.filterwarnings("ignore")

SHORT = [2, 5, 1, 5, 3]  # than the padded input
WITH_EMPTY = [0, 6, 1, 0, 3]


def by_packing(module, x, state, lengths):
    first = module.batch_first
    packed = pack_padded_sequence(x, lengths, first, enforce_sorted=False)
    y, final = module(packed, state)
    return pad_packed_sequence(y, first, total_length=x.shape[first])[0], final


def followed(module, *arguments, **keywords):
    with FlopCounterMode(display=False):
        return module(*arguments, **keywords)


@every_module
@both_dtypes
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("way", [lambda module: module, lambda module: partial(followed, module)])
def test_both_passes_are_those_of_packing(name, dtype, batch_first, way):
    ours, theirs = modules(name, dtype=dtype, batch_first=batch_first)
    x, given = random_input(ours)
    for state in (given, None):
        got = both_passes(ours, x, state, call=partial(way(ours), lengths=SHORT))
        want = both_passes(theirs, x, state, call=partial(by_packing, theirs, lengths=SHORT))
        assert_match(got, want)


@every_module
def test_an_empty_sequence_keeps_its_state_and_padding_is_not_read(name):
    ours, _ = modules(name)
    x, state = random_input(ours)
    with torch.no_grad():
        x[torch.arange(6)[:, None] >= torch.tensor(WITH_EMPTY)] = torch.nan
    got = both_passes(ours, x, state, call=partial(ours, lengths=WITH_EMPTY))
    assert all(tensor.isfinite().all() for tensor in got)
    assert not got[0][:, 0].any()
    for final, initial in zip(got[1:], tensors(state), strict=False):
        assert torch.equal(final[:, [0, 3]], initial[:, [0, 3]])
    standard = both_passes(ours, x, state, call=partial(followed, ours, lengths=WITH_EMPTY))
    assert_match(standard, got)


def test_the_bits_are_those_of_each_sequence_alone():
    ours, _ = modules("lstm-both-ways", dtype=torch.float32)
    x, _ = random_input(ours)
    y, _ = ours(x, lengths=SHORT)
    for n, length in enumerate(SHORT):
        assert torch.equal(y[:length, n], ours(x[:length, n])[0])


@pytest.mark.parametrize(
    "form",
    [tuple, np.array, cyops.LoD, torch.tensor, torch.IntTensor, torch.FloatTensor,
     lambda lengths: [*torch.tensor(lengths)]],
)  # fmt: skip
def test_forms_of_lengths(form):
    ours, _ = modules("gru")
    x, _ = random_input(ours)
    for call in (ours, partial(followed, ours)):
        assert_match(call(x, lengths=form(SHORT)), ours(x, lengths=SHORT))


def test_lengths_may_change_before_the_backward_pass():
    ours, _ = modules("gru")
    x, lengths = random_input(ours)[0], torch.tensor(SHORT)
    loss = wavy_loss(ours(x, lengths=lengths))
    lengths.fill_(6)
    want = torch.autograd.grad(wavy_loss(ours(x, lengths=SHORT)), x)
    assert_match(torch.autograd.grad(loss, x), want)


def test_a_frame_with_lengths():
    ours, _ = modules("gru")
    x, state = random_input(ours, lengths=[1, 1])
    with torch.no_grad():
        y, final = ours(x, state, lengths=[0, 1])
    assert not y[0, 0].any() and torch.equal(final[:, 0], state[:, 0])
    assert_match(y[0, 1], ours(x, state)[0][0, 1])


@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([2, 7, 1, 1, 1], ValueError, "lengths must not exceed the 6 padded steps, got 7"),
        ([2, -1, 1, 1, 1], ValueError, "lengths must not hold negative"),
        ([2, 1], ValueError, "lengths must have a length for each of the 5 padded sequences"),
        ([2.5, 1, 1, 1, 1], ValueError, "lengths must hold whole numbers"),
        (torch.ones(5, dtype=torch.bool), TypeError, "lengths must hold integers"),
    ],
)
def test_bad_lengths(lengths, error, message):
    ours, _ = modules("gru")
    x, _ = random_input(ours)
    with pytest.raises(error, match=message):
        ours(x, lengths=lengths)
    if error is ValueError:
        with pytest.raises((IndexError, RuntimeError), match=r"out of range|refused"):
            followed(ours, x, lengths=lengths)
    with pytest.raises(error, match=message):
        ours.bfloat16()(x.bfloat16(), lengths=lengths)


def test_lengths_go_by_name_with_padded_input():
    ours, _ = modules("gru")
    x, state = random_input(ours)
    for wrong in (x[:, 0], pack_sequence([x[:, 0]])):
        with pytest.raises(ValueError, match="lengths goes with padded, 3-D input"):
            ours(wrong, lengths=[6])
    with pytest.raises(TypeError, match="pass lengths by its name"):
        ours(x, None, SHORT)
    with pytest.raises(RuntimeError, match="Expected hidden size"):
        followed(ours, x, state[:, :2], lengths=SHORT)


def test_dropout_is_alike_on_the_kernels_and_off_them():
    ours, _ = modules("gru-both-ways", dropout=0.5, batch_first=True)
    x, state = random_input(ours)
    got = both_passes(ours, x, state, call=partial(ours, lengths=SHORT))
    assert_match(both_passes(ours, x, state, call=partial(followed, ours, lengths=SHORT)), got)
    assert not got[0][0, 2:].any()
    assert not torch.allclose(got[0], ours.eval()(x, state, lengths=SHORT)[0])


def test_computed_weights_half_precision_and_another_device():
    ours = parametrizations.weight_norm(modules("lstm", dtype=torch.float32)[0], "weight_hh_l0")
    x, _ = random_input(ours)
    want = ours(x, lengths=SHORT)
    assert_match(followed(ours, x, lengths=SHORT), want)
    half = ours.bfloat16()(x.bfloat16(), lengths=SHORT)
    torch.testing.assert_close(half, want, atol=0.03, rtol=0, check_dtype=False)
    y, (_, c) = ours.float().to("meta")(x.to("meta"), lengths=SHORT)
    assert y.is_meta and (y.shape, c.shape) == (want[0].shape, want[1][1].shape)


def test_second_derivatives():
    torch.manual_seed(0)
    ours = cyops.torch.LSTM(2, 2, bidirectional=True, dtype=torch.float64)
    x = torch.randn(3, 3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: tuple(tensors(ours(x, lengths=[2, 0, 3]))), x)


class Model(torch.nn.Module):
    def __init__(self, name="lstm-projected"):
        super().__init__()
        self.inner = modules(name, dtype=torch.float32)[0]

    def forward(self, x, lengths):
        return tuple(tensors(self.inner(x, lengths=lengths)))


@pytest.mark.parametrize("how", TRACERS)
def test_graphs_follow_the_lengths(how):
    if torch.__version__ < "2.8" and how == "strict":
        pytest.skip("it cannot export a subclass of torch.nn.RNNBase")
    model = Model()
    if how == "symbolic_trace":  # whose one node has no parts to list
        model.__class__ = type("Root", (Model,), {"forward": lambda m, x, n: m.inner(x, lengths=n)})
    x, _ = random_input(model.inner)
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        graph = TRACERS[how](model, (x.detach(), torch.tensor(LENGTHS)))
        for lengths in map(torch.tensor, (SHORT, WITH_EMPTY)):
            results = [call(x, lengths) for call in (graph, model)]
            assert_match(*[[y, torch.autograd.grad(wavy_loss(y), x)] for y in results])


@pytest.mark.parametrize("root", ["model", "module", "module without lengths"])
def test_onnx_export(root):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx")
    model, file = Model("lstm-both-ways"), io.BytesIO()
    x, lengths = torch.randn(6, 5, 5), torch.tensor(LENGTHS)
    exported, inputs, names = {
        "model": (model, (x, lengths), ["x", "lengths"]),
        "module": (model.inner, (x, {"lengths": lengths}), ["x", "lengths"]),
        "module without lengths": (model.inner, (x,), ["x"]),
    }[root]
    axes = {"x": [0]}
    torch.onnx.export(exported, inputs, file, dynamo=False, input_names=names, dynamic_axes=axes)
    given = {"x": torch.randn(9, 5, 5), "lengths": torch.tensor([9, 0, 2, 7, 1])}
    given = {name: given[name] for name in names}
    session = onnxruntime.InferenceSession(file.getvalue())
    got = session.run(None, {name: tensor.numpy() for name, tensor in given.items()})
    assert_match([*map(torch.from_numpy, got)], model(given["x"], given.get("lengths")))


@pytest.mark.parametrize("mask", [[[0, 1, 1], [1, 1, 1]], [[1, 0, 1], [1, 1, 0]]])
def test_the_advice_for_a_mask_holds_wherever_its_padding_lies(mask):
    ours, _ = modules("gru", batch_first=True)
    x, mask = torch.randn(2, 3, 5).double(), torch.tensor(mask).bool()
    with pytest.raises(ValueError, match="for a boolean mask") as caught:
        ours(x, lengths=mask)
    codes = re.search(r"pass (.*), which .* the lengths (.*)", str(caught.value)).groups()
    moved, lengths = [
        eval(code, {"pad_sequence": pad_sequence}, {"x": x, "mask": mask}) for code in codes
    ]
    assert_match(ours(moved, lengths=lengths)[1][:, 0], ours(x[0, mask[0]])[1])


@pytest.mark.parametrize("name", ["lstm-projected", "gru"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_off_the_kernels_pytorch_gets_the_modules_own_weights(name, batch_first):
    """cuDNN warns of any others. Half precision takes the way that a GPU takes."""
    ours, _ = modules(name, dtype=torch.float32, batch_first=batch_first)
    x, state = random_input(ours)
    with torch.no_grad():
        padding = torch.arange(6)[:, None] >= torch.tensor(WITH_EMPTY)
        x[padding.t() if batch_first else padding] = torch.nan
    want = ours(x, state, lengths=WITH_EMPTY)
    state = [part.half() for part in tensors(state)]
    given = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (torch.lstm, torch.gru):
                given.extend(args[3])
            return function(*args, **kwargs or {})

    with Spy():
        got = ours.half()(x.half(), state if len(state) == 2 else state[0], lengths=WITH_EMPTY)
    assert [*map(id, given)] == [*map(id, ours.parameters())]
    torch.testing.assert_close(got, want, atol=0.01, rtol=0, check_dtype=False)
