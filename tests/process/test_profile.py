"""What a profile and a comparison tell a user."""

import random
from copy import deepcopy

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from support import assert_same_bits
from support.switch import enabled, on_cyops
from support.torch_habits import WithHead

import cyops
from cyops.torch import compare, convert, quantize


def counts(report):
    return {row.recurrence: (row.calls, row.on_cyops, row.note) for row in report.rows}


def test_each_way_has_its_row():
    x, cell = torch.randn(6, 3, 4), torch.nn.LSTMCell(4, 7)
    plain, half = torch.nn.GRU(4, 5, bidirectional=True), torch.nn.RNN(4, 5).bfloat16()
    converted = convert(torch.nn.LSTM(4, 5, 3, dropout=0.5, proj_size=2))
    frozen, single = quantize(torch.nn.GRU(4, 6), "int8"), convert(torch.nn.GRU(4, 8))
    want = plain(x)[0].detach()
    with cyops.profile() as report:
        assert_same_bits(plain(x)[0].detach(), want)
        half(x.bfloat16())
        converted(x)[0].sum().backward()
        torch.nn.CTCLoss()(
            x.log_softmax(2), x.new_ones(3, 1), torch.full([3], 6), torch.full([3], 1)
        )
        for step in x:
            cell(step)
            with torch.no_grad():
                frozen(step[None]), single(step[None])
    plain(x)
    assert counts(report) == {
        "GRU(4, 5, bidirectional)": (1, False, "cyops is not enabled"),
        "RNN(4, 5)": (1, False, "bfloat16 on cpu"),
        "LSTM(4, 5, 3 layers, projected to 2)": (1, True, "float32"),
        "CTCLoss(4)": (1, False, "cyops is not enabled"),
        "LSTMCell(4, 7)": (6, False, "a cell; cyops.torch.scan can run its whole loop"),
        "GRU(4, 6)": (6, True, "frozen int8"),
        "GRU(4, 8)": (6, True, "float32"),
    }
    assert 0 < sum(row.seconds for row in report.rows) < report.seconds
    assert "cyops, frozen int8" in str(report) and "forward pass alone" in str(report)


def test_it_says_which_calls_round():
    module = torch.nn.GRU(64, 128)
    with enabled("int16") as report:
        module(torch.randn(40, 8, 64)), module(torch.randn(4, 8, 64))
    rounded = "int16" if cyops._kernels.FLOAT32.shorts_are_faster else "float32"
    assert {row.note for row in report.rows} == {rounded, "float32"}


def test_profiles_nest_and_an_empty_one_says_so():
    module, x = torch.nn.GRU(4, 5), torch.randn(6, 3, 4)
    with cyops.profile() as outer:
        with pytest.raises(KeyError), cyops.profile() as inner:
            raise KeyError
        module(x)
    assert len(outer.rows) == 1 and "saw no recurrent layer" in str(inner)


@pytest.fixture(autouse=True)
def quick_comparisons(monkeypatch):
    monkeypatch.setattr("cyops.torch._compare._TURN_SECONDS", 1e-9)


def test_compare_tries_each_mode_with_the_same_seeds():
    model = torch.nn.ModuleList([WithHead(8), torch.nn.Linear(256, 256)])
    before = deepcopy(model.state_dict())

    def run(model):
        x = torch.randn(6, 3, 8) * random.random() * np.random.rand()
        with torch.no_grad():
            model[1].bias += 1
            return {"y": model[0](x), "z": model[1](x.repeat(1, 1, 32)).numpy(), "name": "text"}

    def draws():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    states = draws()
    with enabled():
        stock, *modes = table = compare(model, run)
        on_cyops(model[0], torch.ones(1, 1, 8))
    assert draws() == states and type(model[0]) is WithHead
    assert_same_bits(model.state_dict(), before)
    assert (stock.code, stock.speed, stock.error) == ("stock", 1, 0) and len(modes) == 8
    for mode in modes:
        least, most = (1e-4, 0.05) if "int8" in mode.code else (0, 1e-3)
        assert least < mode.error < most and mode.speed > 0 and not mode.note
        assert eval(mode.code, {"cyops": cyops, "model": deepcopy(model)}) and mode.code in str(
            table
        )


def test_compare_gives_the_reason_of_a_mode_that_fails():
    def train(model):
        model(torch.randn(6, 3, 4))[0].sum().backward()
        return [weight.grad for weight in model.parameters()]

    table = compare(convert(torch.nn.GRU(4, 5)), train)
    assert [mode.speed is None for mode in table] == [False] * 3 + [True] * 3
    assert "has no backward pass" in table[-1].note and 0 < table[1].error < 1e-5


def test_compare_catches_mistakes():
    model = torch.nn.GRU(4, 5)
    assert compare(model, lambda _: model(torch.ones(2, 4)))[1].note == "nothing ran on cyops"
    with pytest.raises(TypeError, match="run must return tensors"):
        compare(model, lambda _: None)
    with pytest.raises(TypeError, match="run must be a function"):
        compare(model, torch.ones(2, 4))
    with pytest.raises(ZeroDivisionError):
        compare(model, lambda _: 1 / 0)


def test_compare_copies_held_results_and_sees_errors_beside_a_mask():
    model, x = torch.nn.GRU(4, 5), torch.randn(6, 3, 4)
    model.last_state = model(x)[1]
    table = compare(model, lambda model: model(x)[0].masked_fill(x[..., :1] > 0, -1e9))
    assert "int8" in table[-1].code and 1e-5 < table[-1].error < 0.05
