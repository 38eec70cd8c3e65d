"""The modules and `layer.vjp` against torch.nn: results, gradients and errors."""

import copy
import pickle
import re
import subprocess
import sys

import pytest
from support import assert_same_on_any_threads, leaves, run_python

pytest.importorskip("torch")

import torch
from support.torch_models import (
    CONFIGS,
    LENGTHS,
    assert_match,
    assert_same_training,
    both_dtypes,
    both_passes,
    every_form,
    every_module,
    modules,
    random_input,
    tensors,
    wavy_loss,
)
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

import cyops.torch

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@every_module
@every_form
@both_dtypes
def test_results_and_gradients_match_pytorch(name, form, dtype):
    ours, theirs = modules(name, dtype=dtype, batch_first=form != "time-first")
    x, state = random_input(ours, form)
    assert_same_training(ours, theirs, x, state)
    assert_same_training(ours, theirs, x, None)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            result = ours(x, state)
            assert_match(result, theirs(x, state))
        assert not any(tensor.requires_grad for tensor in tensors(result))


@every_module
@both_dtypes
@pytest.mark.parametrize(("inputs", "units", "lengths"), [(5, 19, LENGTHS), (70, 48, [40, 9] * 9)])
def test_vjp_matches_pytorch(name, dtype, inputs, units, lengths):
    _, theirs = modules(name, inputs, units, dtype)
    kind, config = CONFIGS[name]
    layer = getattr(cyops, kind)(inputs, units, **config, dtype=str(dtype).removeprefix("torch."))
    layer.load_state_dict(theirs.state_dict())
    packed, state = random_input(theirs, "unsorted", lengths)
    x = packed.data

    def ragged(x, state):
        y, final = theirs(pack_sequence(x.split(lengths), enforce_sorted=False), state)
        return torch.cat(unpack_sequence(y)), final

    def as_state(parts):
        return parts if kind == "LSTM" else parts[0]

    y, final, backward = layer.vjp(
        x.detach(), lengths, as_state([part.detach() for part in tensors(state)])
    )
    results = [torch.from_numpy(array).requires_grad_() for array in leaves([y, final])]
    grad_y, *grad_state = torch.autograd.grad(wavy_loss(results), results)
    gradients = [torch.from_numpy(g) for g in leaves(backward(grad_y, as_state(grad_state)))]
    assert_match([results, gradients], both_passes(theirs, x, state, call=ragged))


@pytest.mark.parametrize("name", ["lstm-both-ways", "lstm-projected", "gru", "rnn-relu"])
@every_form
@both_dtypes
def test_dropout_draws_the_masks_that_pytorch_draws(name, form, dtype):
    ours, theirs = modules(name, dtype=dtype, dropout=0.4, batch_first=form != "time-first")
    x, state = random_input(ours, form)
    assert_same_training(ours, theirs, x, state)
    assert_same_training(ours, theirs, x, None)
    dropped = tensors(ours(x, state))[0]
    assert_same_training(ours.eval(), theirs.eval(), x, state)
    assert not torch.allclose(dropped, tensors(ours(x, state))[0])


@pytest.mark.parametrize("name", ["lstm-projected", "gru", "rnn-relu"])
def test_same_bits_on_any_threads(name):
    ours, _ = modules(name, 40, 72, torch.float32)
    x, state = random_input(ours, "unsorted", [30, 7, 19] * 7)

    def loss(result):
        return sum(tensor.square().sum() for tensor in tensors(result))

    assert_same_on_any_threads(lambda: [t.detach() for t in both_passes(ours, x, state, loss)])


def test_packed_output_keeps_the_order():
    ours, theirs = modules("gru")
    x, _ = random_input(ours, "unsorted")
    assert_match(unpack_sequence(ours(x)[0]), unpack_sequence(theirs(x)[0]))


def test_an_empty_batch():
    ours, theirs = modules("lstm-both-ways")
    assert_same_training(ours, theirs, torch.zeros(3, 0, 5).double().requires_grad_(), None)


def test_no_steps_pass_the_state_through():
    ours, _ = modules("gru")
    x, state = random_input(ours, lengths=[0, 0])
    y, final = ours(x, state)
    assert y.shape == (0, 2, 19)
    assert torch.equal(final, state)
    assert torch.equal(torch.autograd.grad(final, state, final)[0], state)


def test_strided_tensors_and_expanded_gradients():
    ours, theirs = modules("lstm-projected")
    for module in (ours, theirs):
        for weight in module.parameters():
            weight.data = torch.stack([weight.data] * 2, -1)[..., 1]
    x, state = random_input(ours)
    x = x.transpose(0, 2).contiguous().transpose(0, 2)
    state = [part[:, :1].expand_as(part) for part in state]
    assert_same_training(ours, theirs, x, state, loss=lambda r: sum(t.sum() for t in tensors(r)))


@every_module
def test_the_same_seed_gives_the_same_module(name):
    kind, config = CONFIGS[name]
    built = []
    for library in (cyops.torch, torch.nn):
        torch.manual_seed(0)
        built.append(getattr(library, kind)(5, 19, **config))
    ours, theirs = built
    assert isinstance(ours, type(theirs))
    assert repr(ours) == f"{repr(theirs)[:-1]}, cyops=float)"
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    theirs.load_state_dict(ours.state_dict())


@pytest.mark.parametrize("name", ["lstm-projected", "gru", "rnn-relu"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_independent(name, clone):
    ours, theirs = modules(name)
    x, state = random_input(ours)
    pending = ours(x, state)
    twin = clone(ours)
    ours.reset_parameters()
    assert type(twin) is type(ours)
    assert not re.search(rb"cyops\.torch\._[a-z]", pickle.dumps(ours))  # a file of ours
    assert_same_training(twin, theirs, x, state)
    assert_match(pending, twin(x, state))


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.float64)


@pytest.mark.parametrize(
    ("name", "x", "state", "message"),
    [
        ("lstm", zeros(5), None, "input must be 2-D or 3-D"),
        ("gru", zeros(1, 2, 3, 5), None, "input must be 2-D or 3-D"),
        ("lstm", zeros(2, 3, 4), None, "input_size = 5 features, got 4"),
        ("lstm", zeros(2, 3, 5).float(), None, "weights' dtype, torch.float64, got torch.float32"),
        ("rnn", zeros(2, 3, 5).long(), None, "got torch.int64"),
        (
            "gru",
            zeros(2, 3, 5),
            zeros(2, 2, 19),
            r"hx must have shape \(2, 3, 19\), got \(2, 2, 19",
        ),
        ("gru", zeros(2, 3, 5), zeros(2, 19), "hx must have shape"),
        ("gru", zeros(2, 5), zeros(2, 1, 19), r"hx must have shape \(2, 19\)"),
        ("gru", zeros(2, 3, 5), zeros(2, 3, 19).float(), "hx must have the input's dtype"),
        ("lstm", zeros(2, 3, 5), zeros(1, 3, 19), "hx must be a pair"),
        ("lstm", zeros(2, 3, 5), [zeros(1, 3, 19)] * 3, "hx must be a pair"),
        ("lstm", zeros(2, 3, 5), (zeros(1, 3, 19), zeros(1, 3, 9)), r"hx\[1\] must have shape"),
        ("gru", pack_sequence([zeros(2, 1, 5)]), None, "packed input must be 2-D"),
    ],
)
def test_bad_input_raises_the_type_that_pytorch_raises(name, x, state, message):
    ours, theirs = modules(name)
    with pytest.raises((ValueError, RuntimeError), match=message) as caught:
        ours(x, state)
    with pytest.raises((caught.type, IndexError)):
        theirs(x, state)


@pytest.mark.parametrize(
    ("sizes", "order", "message"),
    [
        ([2, 3], None, "never increase"),
        ([6, -1], None, "never increase"),
        ([], None, "never increase"),
        ([3, 3], None, "sum to the 5 rows, got 6"),
        ([3, 2], [0, 1, 3], "an order of 3 sequences"),
        ([3, 2], [0, 1, 1], "an order of 3 sequences"),
        ([3, 2], [0, 1], "an order of 3 sequences"),
    ],
)
def test_a_malformed_packed_sequence(sizes, order, message):
    order = order and torch.tensor(order)
    with pytest.raises(RuntimeError, match=message):
        modules("gru")[0](PackedSequence(zeros(5, 5), torch.tensor(sizes), order, order))


@pytest.mark.parametrize("to", ["meta", torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["lstm", "gru", "rnn"])
def test_another_device_or_half_precision_goes_to_pytorch(name, to):
    ours, theirs = modules(name, dtype=torch.float32)
    x, _ = random_input(ours)
    x = x.detach().to(to).requires_grad_()
    got, want = (both_passes(module.to(to), x, None) for module in (ours, theirs))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.slow
def test_a_frame_runs_on_a_small_stack():
    run_python("""
        import os, threading, torch, cyops.torch
        lstm, results = cyops.torch.LSTM(300, 300).requires_grad_(False), []
        frames = [torch.randn(1, batch, 300) for batch in (1, 8)]
        want = [lstm(x) for x in frames]
        threading.stack_size(max(32768, os.sysconf("SC_THREAD_STACK_MIN")))
        thread = threading.Thread(target=lambda: results.extend([lstm(x) for x in frames]))
        thread.start()
        thread.join()
        torch.testing.assert_close(results, want, rtol=0, atol=0)
    """)


def test_what_the_modules_cannot_run():
    x = torch.zeros(2, 3, 5)
    with pytest.raises(RuntimeError, match=r"input must be on the CPU .* got device meta"):
        cyops.torch.GRU(5, 4)(x.to("meta"))
    module = cyops.torch.GRU(5, 4)
    with pytest.raises(TypeError, match="input must be a tensor, got ndarray"):
        module(x.numpy())
    for odd in (x.to_sparse(), torch.nested.nested_tensor(list(x), layout=torch.jagged)):
        with pytest.raises(TypeError, match="input must be a dense tensor"):
            module(odd)
    with pytest.raises(TypeError, match=r"hx must be a pair \(h, c\), got int"):
        cyops.torch.LSTM(5, 4)(x, 0)
    module.bias_hh_l0.data = torch.zeros(3)
    with pytest.raises(RuntimeError, match=r"bias_hh_l0 must have shape \(12,\), got \(3,\)"):
        module(x)


@pytest.mark.parametrize("first", ["cyops", "torch"])
@pytest.mark.slow
def test_either_import_order(first):
    """Both bring an OpenMP runtime."""
    script = f"""
import sys, {first}
assert ("torch" in sys.modules) == ({first!r} == "torch")
import cyops
cyops.set_num_threads(2)
cyops.LSTM(64, 64)([[0.0] * 64] * 640, [20] * 32)
import torch, cyops.torch
torch.set_num_threads(2)
ours, theirs, x = cyops.torch.LSTM(64, 64), torch.nn.LSTM(64, 64), torch.randn(20, 32, 64)
ours.load_state_dict(theirs.state_dict())
got, want = (torch.autograd.grad(m(x)[0].mean(), m.weight_hh_l0) for m in (ours, theirs))
torch.testing.assert_close(got, want)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@every_module
@every_form
def test_a_single_step_matches_pytorch(name, form):
    ours, theirs = modules(name, dtype=torch.float32, batch_first=form != "time-first")
    assert_same_training(ours, theirs, *random_input(ours, form, [1, 1, 1]))


@pytest.mark.parametrize("name", ["lstm", "lstm-projected-no-bias", "gru", "rnn"])
@pytest.mark.parametrize("batch", [1, 5])
def test_a_frame_a_call_has_the_bits_of_one_call_and_fresh_weights(name, batch):
    ours, _ = modules(name, 40, 72, torch.float32)
    x, initial = random_input(ours, lengths=[3] * batch)
    for _ in range(2):
        state, frames = initial, []
        for frame in x.split(1):
            y, state = ours(frame, state)
            frames.append(y)
        got, want = tensors([torch.cat(frames), state]), tensors(ours(x, initial))
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        ours.weight_hh_l0.data.neg_()
