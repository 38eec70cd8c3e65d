"""convert and revert, on our own models and on a published one."""

import os
import re
import sys
import types
import warnings
import zipfile
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
from support.kernel_calls import kernels_reached
from support.torch_models import assert_match, assert_same_training, modules, random_input
from torch.nn.utils import parametrizations, parametrize

import cyops.torch
from cyops.torch import convert, revert

NAMES = ("LSTM", "GRU", "RNN", "CTCLoss")


def test_only_the_classes_change():
    parts = [getattr(torch.nn, name)(4, 5) for name in NAMES[:3]] + [torch.nn.CTCLoss(2)]
    model = torch.nn.ModuleList([torch.nn.Sequential(*parts), parts[0], torch.nn.Linear(2, 2)])
    parts[1].eval()
    calls = []
    parts[0].register_forward_hook(lambda module, *_: calls.append(type(module)))
    before = [(module, dict(vars(module))) for module in model.modules()]
    weights = list(model.parameters())
    for change, library in [(convert, cyops.torch), (convert, cyops.torch), (revert, torch.nn)]:
        assert change(model) is model
        assert [type(part) for part in parts] == [getattr(library, name) for name in NAMES]
        assert [(module, vars(module)) for module in model.modules()] == before
        assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
        model[1](torch.zeros(3, 4))
        assert calls.pop() is library.LSTM
    assert type(convert(torch.nn.GRU(4, 5))) is cyops.torch.GRU
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got OrderedDict"):
        convert(model.state_dict())


def test_subclasses_are_left_alone():
    class Mine(torch.nn.LSTM):
        pass

    class Derived(cyops.torch.LSTM):
        pass

    assert type(convert(Mine(4, 5), subclasses=False)) is Mine
    with pytest.warns(UserWarning, match="leaves the subclass Derived"):
        assert type(revert(Derived(4, 5))) is Derived


@pytest.mark.parametrize("where", [{"device": "meta"}, {"dtype": torch.bfloat16}])
def test_a_module_that_comes_to_the_cpu_later_runs_on_the_kernels(where):
    module = convert(torch.nn.GRU(4, 5, **where)).to_empty(device="cpu").float()
    assert kernels_reached(module, torch.ones(3, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("change", [convert, partial(cyops.torch.quantize, dtype="int8")])
def test_one_warning_says_what_was_passed_over_and_why(change):
    def warnings_of(**parts):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            change(torch.nn.ModuleDict(parts))
        return [str(warning.message) for warning in caught]

    (message,) = warnings_of(
        cell=torch.nn.LSTMCell(2, 2),
        scripted=torch.jit.script(torch.nn.Sequential(torch.nn.GRU(2, 2))),
        small=torch.ao.nn.quantized.dynamic.LSTM(2, 2),
        plain=torch.nn.GRU(2, 2),
    )
    for line in [r"cell .*: a cell", r"scripted\.0 .*: TorchScript", "small .*: quantised by"]:
        assert re.search(rf"model\.{line}", message)
    assert "plain" not in message
    (message,) = warnings_of(head=torch.nn.Linear(2, 2))
    assert message.startswith("the model has nothing for cyops")
    assert not warnings_of(done=change(torch.nn.GRU(2, 2)), head=torch.nn.Linear(2, 2))


def test_a_parametrised_module():
    theirs = parametrizations.weight_norm(modules("gru")[1], "weight_hh_l0")
    ours = convert(parametrizations.weight_norm(modules("gru")[1], "weight_hh_l0"))
    assert isinstance(ours, cyops.torch.GRU)
    assert_same_training(ours, theirs, *random_input(ours))
    assert_same_training(revert(ours), theirs, *random_input(ours))
    assert type(parametrize.remove_parametrizations(ours, "weight_hh_l0")) is torch.nn.GRU


@pytest.mark.filterwarnings("ignore")
def test_tools_that_go_by_exact_type_work_after_revert():
    model = revert(torch.nn.Sequential(cyops.torch.LSTM(4, 5)))
    assert (
        type(torch.ao.quantization.quantize_dynamic(model)[0]) is torch.ao.nn.quantized.dynamic.LSTM
    )


@pytest.mark.skipif(not os.environ.get("CYOPS_TEST_WHEELS"), reason="needs CYOPS_TEST_WHEELS")
def test_resemblyzer(tmp_path, monkeypatch):
    """Its own code and weights, less the audio module, which needs librosa and is not called."""
    (wheel,) = Path(os.environ["CYOPS_TEST_WHEELS"]).glob("[Rr]esemblyzer*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    package = types.ModuleType("resemblyzer")
    package.__path__, package.audio = [str(tmp_path / "resemblyzer")], None
    monkeypatch.setitem(sys.modules, "resemblyzer", package)
    from resemblyzer.voice_encoder import VoiceEncoder

    theirs = VoiceEncoder("cpu", verbose=False)
    ours = convert(deepcopy(theirs))
    assert type(ours.lstm) is cyops.torch.LSTM
    torch.manual_seed(0)
    mels = (0.01 * torch.randn(3, 40, 40).square()).requires_grad_()

    def both_passes(model):
        voices = model(mels)
        return voices, torch.autograd.grad(
            voices[0] @ voices[1:].sum(0), [mels, *model.parameters()]
        )

    got, want = both_passes(ours), both_passes(theirs)
    assert all(gradient.abs().max() > 0 for gradient in want[1])
    assert_match(got, want)
