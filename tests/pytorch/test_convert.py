"""convert and revert, on our own models and on a published one."""

import os
import sys
import types
import zipfile
from copy import deepcopy
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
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


def test_what_we_cannot_run_is_left_alone():
    class Mine(torch.nn.LSTM):
        pass

    class Derived(cyops.torch.LSTM):
        pass

    for module in (Mine(4, 5), torch.nn.GRU(4, 5).bfloat16(), torch.nn.RNN(4, 5, device="meta")):
        kind = type(module)
        assert type(convert(module, subclasses=False)) is kind
    with pytest.warns(UserWarning, match="leaves the subclass Derived"):
        assert type(revert(Derived(4, 5))) is Derived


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
