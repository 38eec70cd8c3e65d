"""Our modules beneath a library's subclasses."""

import io
import pickle
import warnings
from contextlib import nullcontext
from copy import copy, deepcopy
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from support.kernel_calls import kernels_reached
from support.torch_habits import HalvesAWeight, MixedLSTM, NegatesItsState, WithHead
from support.torch_models import assert_match, assert_same_training, random_input
from torch.nn.utils import parametrizations, parametrize
from torch.utils.flop_counter import FlopCounterMode

import cyops.torch
from cyops.torch import convert, quantize, revert

MAKERS = [lambda: MixedLSTM(4, 5, 2), lambda: WithHead(4), lambda: HalvesAWeight(4, 5)]


def runs_on_the_kernels(module):
    return "run_forward" in kernels_reached(module, random_input(module)[0])


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("make", MAKERS)
def test_its_methods_stay_in_front(make):
    theirs = make()
    ours = convert(deepcopy(theirs), subclasses=True)
    assert isinstance(ours, type(theirs)) and repr(ours).replace(", cyops=float", "") == repr(
        theirs
    )
    assert runs_on_the_kernels(ours) and not runs_on_the_kernels(theirs)
    assert_same_training(ours, theirs, *random_input(ours))
    assert type(convert(ours, subclasses=True)) is type(convert(make(), subclasses=True))
    assert type(revert(ours)) is type(theirs) and vars(ours).keys() == vars(theirs).keys()


def test_its_own_keywords_keep_their_meaning():
    theirs = MixedLSTM(4, 5)
    ours, x = convert(deepcopy(theirs), subclasses=True), torch.randn(6, 2, 4)
    assert_match(ours(x, lengths=[2, 3]), theirs(x, lengths=[2, 3]))


@pytest.mark.parametrize("make", MAKERS[:2])
@pytest.mark.parametrize(
    "duplicate", [copy, deepcopy, through_a_file, lambda m: pickle.loads(pickle.dumps(m, 0))]
)
def test_copies_and_pickles(make, duplicate):
    ours = convert(make(), subclasses=True)
    twin = duplicate(ours)
    assert type(twin) is type(ours) and runs_on_the_kernels(twin)
    assert_same_training(twin, ours, *random_input(ours))


def test_one_warning_names_those_left_alone():
    class Derived(cyops.torch.GRU):
        pass

    class Loss(torch.nn.CTCLoss):
        pass

    parts = [MixedLSTM(4, 5), MixedLSTM(4, 5), Loss(), Derived(4, 5), torch.nn.GRU(4, 5)]
    model, kinds = torch.nn.ModuleList(parts), [*map(type, parts)]
    with pytest.warns(UserWarning, match="subclasses=True") as caught:
        convert(model)
    (message,) = [str(warning.message) for warning in caught]
    assert message.count("support.torch_habits.MixedLSTM") == 2 and "Loss" in message
    assert "Derived" not in message and caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        convert(model, subclasses=False)
        assert [*map(type, parts)] == [*kinds[:4], cyops.torch.GRU]
        convert(convert(model, subclasses=True))
    assert isinstance(parts[2], cyops.torch.CTCLoss) and type(parts[3]) is Derived
    with pytest.raises(TypeError, match="subclasses must be True or False, got 'no'"):
        convert(model, subclasses="no")


def test_a_parametrised_subclass():
    def make():
        torch.manual_seed(0)
        return parametrizations.weight_norm(MixedLSTM(4, 5), "weight_hh_l0")

    ours = convert(make(), subclasses=True)
    assert runs_on_the_kernels(ours)
    assert_same_training(ours, make(), *random_input(ours))
    assert type(parametrize.remove_parametrizations(revert(ours), "weight_hh_l0")) is MixedLSTM


@pytest.mark.filterwarnings("ignore")
def test_tracers():
    ours, x = convert(torch.nn.Sequential(WithHead(4)), subclasses=True), torch.randn(6, 2, 4)
    assert_match(torch.export.export(ours, (x,), strict=False).module()(x), ours(x))
    torch.compiler.reset()
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_match(torch.compile(ours, backend="aot_eager")(x), ours(x))


@pytest.mark.parametrize("make", MAKERS[:2])
def test_a_frozen_subclass(make):
    theirs = make()
    ours, x = deepcopy(theirs), torch.randn(6, 2, 4)
    with pytest.warns(UserWarning, match="(?s)quantize leaves .* a subclass"):
        assert type(quantize(ours, "int8")) is type(theirs)
    converted = type(convert(ours, subclasses=True))
    assert type(quantize(ours, "int8", subclasses=False)) is converted
    quantize(ours, "float32")  # converting it was consent enough
    for module in (ours, deepcopy(ours), through_a_file(ours).to("cpu")):
        assert isinstance(module, type(theirs)) and "cyops=frozen float32" in repr(module)
        assert_match(module(x), theirs(x))
    other = make()
    ours.load_state_dict(other.state_dict(), assign=True)
    assert_match(ours(x), other(x))
    assert type(revert(ours)) is type(theirs)
    assert_same_training(ours, other, *random_input(ours))


def test_a_frozen_subclass_cannot_silently_compute_a_weight():
    with pytest.raises(RuntimeError, match="revert"):
        quantize(HalvesAWeight(4, 5), "int8", subclasses=True)(torch.randn(6, 2, 4))


@pytest.mark.parametrize("change", [convert, partial(quantize, dtype="int8")])
def test_one_that_overrides_a_helper_is_left_to_pytorch_with_a_warning(change):
    module, x = NegatesItsState(4, 5), torch.randn(3, 2, 4)
    want = module(x)
    with pytest.warns(UserWarning, match=r"NegatesItsState\): overrides permute_hidden") as caught:
        change(module, subclasses=True)
    assert len(caught) == 1 and not runs_on_the_kernels(module)
    assert_match(module(x, lengths=[3, 3]) if change is convert else module(x), want)


@pytest.mark.parametrize("form", ["time-first", "unsorted"])
@pytest.mark.parametrize("lengths", [[1, 1], [2, 3]])
def test_a_helper_that_a_subclass_of_ours_or_an_instance_overrides_runs(form, lengths):
    with pytest.warns(UserWarning, match="runs on PyTorch's own code, as it overrides permute_h"):
        derived = type("Derived", (NegatesItsState, cyops.torch.GRU), {})(4, 5)
    theirs, patched = NegatesItsState(4, 5), cyops.torch.GRU(4, 5)
    patched.permute_hidden = theirs.permute_hidden
    x, state = random_input(theirs, form, lengths)
    for ours in (derived, patched):
        ours.load_state_dict(theirs.state_dict())
        with torch.no_grad():
            assert_match(ours(x, state), theirs(x, state))
            for way in (nullcontext(), FlopCounterMode(display=False)) * (form == "time-first"):
                with way:
                    assert_match(ours(x, state, lengths=[len(x)] * 2), theirs(x, state))
