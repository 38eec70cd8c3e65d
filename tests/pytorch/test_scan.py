"""`cyops.torch.scan` gives the plain loop's results and gradients, on the kernels where it may."""

import random
import warnings
from collections import namedtuple

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from support import assert_same_bits
from support.torch_models import GRAPH_MAKERS, assert_match, tensors, wavy_loss
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import cyops
from cyops.torch import scan

STEPS, BATCH, UNITS = 5, 3, 6


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plain(step, state, xs):
    ys = []
    for x in xs if isinstance(xs, torch.Tensor) else zip(*xs, strict=True):
        state, y = step(state, x)
        ys.append(y)
    return state, None if y is None else torch.stack(ys)


def on_kernels(*arguments, **options):
    with cyops.profile() as report:
        results = scan(*arguments, **options)
    assert [row.on_cyops for row in report.rows] == [True], report
    return results


def with_gradients(results, leaves):
    loss = wavy_loss([part for part in tensors(results) if part.is_floating_point()])
    return results, torch.autograd.grad(loss, leaves, materialize_grads=True)


def assert_as_plain(step, state, xs, constants=(), run=on_kernels):
    leaves = [x for x in tensors([state, xs, *constants]) if x.requires_grad]
    got, want = [with_gradients(f(step, state, xs), leaves) for f in (run, plain)]
    for a, b in zip(tensors(got), tensors(want), strict=True):
        assert_match(a, b) if a.is_floating_point() else assert_same_bits(a, b)


# In these, h and x are (batch, units), W is a matrix, b a bias, and m has a row for each sequence.
EXPRESSIONS = """
F.linear(h, W, b) + F.linear(x, W) + x @ W + torch.mm(h, W.t()) + h.matmul(W * m[0])
torch.addmm(b, h, W) + torch.addmm(x, h, W, beta=0.5, alpha=2) + m.addmm(x, W)
(1 - h) * x / (2 + m * m) - 3 / (x * x + 1) + -h + torch.add(h, x, alpha=2) + torch.rsub(h, b)
h**2 + x**3 + (h.abs() + 1) ** 0.5 + (x.square() + 1).pow(-1.5) + 2**h + x**1 + x**0 + x**4
(h.abs() + 0.1) ** b + (x.exp() + 1).rsqrt() + (h.abs() + 1).log() + x.abs().log1p().sqrt()
torch.lerp(h, x, 0.3) + h.lerp(m, x) + torch.addcmul(h, x, b, value=3) + h.addcdiv(x, b.exp())
h.sigmoid() + F.logsigmoid(9 * x) + F.relu(h) + F.leaky_relu(x, 0.2) + torch.tanh(x) + F.elu(x, 2)
F.softplus(15 * h) + F.softplus(x, 2, 1) + F.silu(x) + F.gelu(3 * h) + F.hardtanh(x, -0.2, 0.5)
F.gelu(h, approximate="tanh") + F.dropout(x, 0.5, False) + F.dropout(h, 0.0) + x.exp().reciprocal()
torch.minimum(h, x) + torch.max(h, b) + h.clamp(-0.3, 0.4) + x.clamp(min=m) + x.clamp_max(0.1)
torch.where(h > x, h, 2.0) + h.where(x <= 0, m) + (x >= b).double() + (h != x) * m + h.detach() * x
((h < 0) & ~(x > 0) | (m > 1)).to(h) * h + h.masked_fill(x == 1, 2) + (1 - (x > 0).float()) * b
torch.cat(h.chunk(4, 1)[::-1], -1) + torch.cat([x.split([1, 5], 1)[1], m[:, :1]], dim=1)
h[:, 0].unsqueeze(1) * x[..., -1:] + x[:, 2:3].squeeze(1)[:, None] * x
h[:, 1].view(-1, 1).expand_as(h) + x.reshape(len(x), -1)
torch.stack([a * m[:, 0] for a in h.unbind(1)[::-1]], 1) + torch.cat(x.split(4, -1)[::-1], 1)
h * h.sum(1, True) + x.mean(-1)[:, None] + h.var(1, keepdim=True) + x.std(-1, False, True)
h.softmax(1) + F.softmax(900 * x, dim=-1) + F.log_softmax(h, 1) + torch.softmax(x, 1)
F.layer_norm(h, (6,), b, b * 2, 0.1) + F.layer_norm(x, [6])
(h * 2).add_(x).mul_(3).relu_() + F.relu(x + 1, inplace=True) + x.clone().clamp_(min=0)
h + torch.ones_like(h) + h.new_zeros(h.shape) + torch.full((len(x), h.size(1)), 0.5) + m.type_as(h)
torch.cat([h[:, ::2], x[...].narrow(1, -3, 2), x[:][:, 0, None]], axis=1) + (h @ b).unsqueeze(1)
((h > 0) * (x > 0) ^ (m > 0)).long() * +h + F.relu6(5 * x) + (h > x).type(h.dtype).contiguous()
m
x
"""


@pytest.mark.parametrize("expression", EXPRESSIONS.strip().split("\n"))
@pytest.mark.parametrize("batch", [1, UNITS])
def test_each_operation(expression, batch):
    names = {"W": leaf(UNITS, UNITS), "b": leaf(UNITS), "m": leaf(batch, UNITS)}

    def step(h, x):
        y = eval(expression, {"torch": torch, "F": F, "h": h, "x": x} | names)
        return y.tanh(), y

    arguments = step, leaf(batch, UNITS), leaf(STEPS, batch, UNITS)
    assert_as_plain(*arguments, names.values())

    leaves = [*arguments[1:], *names.values()]

    def second(run):
        loss = wavy_loss(run(*arguments))
        first = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
        return torch.autograd.grad(
            wavy_loss([g / 1e4 for g in first]), leaves, materialize_grads=True
        )

    assert_match(second(on_kernels), second(plain))


@pytest.mark.parametrize(
    "function",
    [
        torch.minimum,
        torch.maximum,
        torch.clamp_min,
        torch.clamp_max,
        lambda a, b: a.abs() + a.relu() + 2 * F.leaky_relu(b) + 4 * F.hardtanh(a) + 8 * F.elu(b, 3),
        lambda a, b: a.clamp(-1, 1) + 2 * b.clamp(min=0),
        lambda a, b: a.abs() ** (b + 2) + a ** b.detach().abs(),
    ],
)
def test_gradients_at_ties(function):
    a, b = torch.cartesian_prod(*[torch.arange(-1.0, 2, dtype=torch.float64)] * 2).t()[:, None]
    xs = a.clone().requires_grad_(), b.clone().requires_grad_()
    assert_as_plain(lambda _, x: (None, function(*x)), None, xs)


@pytest.mark.parametrize("seed", range(30))
def test_random_steps(seed):
    choose = random.Random(seed).choice
    names = {"W": leaf(UNITS, UNITS), "b": leaf(UNITS), "m": leaf(BATCH, UNITS)}
    lines = EXPRESSIONS.strip().replace("900 *", "").split("\n")
    script = [(choose(lines), choose(range(n + 3)), choose(range(n + 3))) for n in range(5)]
    results = [choose(range(8)) for _ in range(3)]

    def step(state, x):
        values = [*state, x]
        for line, first, second in script:
            given = {"torch": torch, "F": F, "h": values[first], "x": values[second]}
            values.append((eval(line, given | names) * values[first].sigmoid() / 4).tanh())
        return (values[results[0]], values[results[1]]), values[results[2]]

    state = leaf(BATCH, UNITS), leaf(BATCH, UNITS)
    assert_as_plain(step, state, leaf(3, BATCH, UNITS), names.values())


@pytest.mark.parametrize(
    "make", [nn.LSTMCell, nn.GRUCell, nn.RNNCell, lambda *n: nn.RNNCell(*n, False, "relu")]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pytorchs_cells(make, dtype):
    cell, head = make(4, 19).to(dtype), nn.Sequential(nn.LayerNorm(19), nn.Linear(19, 2)).to(dtype)
    h = leaf(BATCH, 19, dtype=dtype)

    def step(state, x):
        state = cell(x, state)
        return state, head(tensors(state)[0])

    state, constants = (
        (h, h) if make is nn.LSTMCell else h,
        [*cell.parameters(), *head.parameters()],
    )
    assert_as_plain(step, state, leaf(STEPS, BATCH, 4, dtype=dtype), constants)


def in_the_loop(step, *arguments, **options):
    with pytest.warns(UserWarning, match="plain loop"):
        return scan(lambda h, x: step(h, x.sin().asin()), *arguments, **options)


@pytest.mark.parametrize("run", [on_kernels, in_the_loop])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_lengths(run, reverse, batch_first):
    cell, lengths = nn.GRUCell(2, 4).double(), [3, 0, 5, 1]
    h, x = leaf(4, 4), torch.rand(6, 4, 2, dtype=torch.float64)
    x[torch.arange(6)[:, None] >= torch.tensor(lengths)] = torch.nan
    leaves = [h, x.requires_grad_(), *cell.parameters()]

    def step(h, x):
        h = cell(x, h)
        return h, h + 1

    finals, ys = [], torch.zeros(6, 4, 4, dtype=torch.float64)
    for n, length in enumerate(lengths):
        state = h[n : n + 1]
        for time in range(length)[:: -1 if reverse else 1]:
            state, ys[time, n : n + 1] = step(state, x[time, n : n + 1])
        finals.append(state)
    order = (lambda x: x.transpose(0, 1)) if batch_first else (lambda x: x)
    got = run(step, h, order(x), lengths=lengths, reverse=reverse, batch_first=batch_first)
    assert got[1].is_contiguous()
    want = torch.cat(finals), order(ys)
    assert_match(with_gradients(got, leaves), with_gradients(want, leaves))


def test_nests_masks_and_whole_numbers():
    Pair = namedtuple("Pair", "first second")

    def step(state, x):
        seen = state["seen"] | x.second["done"]
        total = state["total"] * (1 - x.second["count"].float()) + x.first * (x.second["count"] < 1)
        return {"total": total, "seen": seen}, [Pair(total, None), {"seen": seen}]

    state = {"total": torch.zeros(BATCH), "seen": torch.zeros(BATCH, dtype=torch.bool)}
    flags = {"done": torch.rand(STEPS, BATCH) < 0.3, "count": torch.randint(2, (STEPS, BATCH))}
    got, (pair, last) = on_kernels(step, state, Pair(x := torch.randn(STEPS, BATCH), flags))
    for time in range(STEPS):
        state, _ = step(state, Pair(x[time], {name: flag[time] for name, flag in flags.items()}))
        assert_same_bits([pair.first[time], last["seen"][time]], [state["total"], state["seen"]])
    assert_same_bits(got, state)
    assert pair.second is None and [*got] == [*state]


def test_what_no_result_uses_gets_no_gradient():
    used, detached, for_y = leaf(UNITS), leaf(UNITS), leaf(UNITS)

    def step(h, x):
        return h * used + (x * detached).detach(), (h * 0 * for_y).sqrt()

    on_kernels(step, torch.ones(BATCH, UNITS).double(), leaf(STEPS, BATCH, UNITS))[
        0
    ].sum().backward()
    assert used.grad.isfinite().all() and detached.grad is None and for_y.grad is None


def test_each_call_sees_the_weights_numbers_and_modes_as_they_are():
    layer, rate = nn.Linear(UNITS, UNITS).double(), 0.5
    h, xs = leaf(BATCH, UNITS), leaf(STEPS, BATCH, UNITS)

    def step(h, x):
        h = layer(h).tanh() * rate + x ** rate.__ceil__()
        return (h.relu() if layer.training else h), h

    for _ in range(3):
        assert_as_plain(step, h, xs, [layer.weight])
        layer.weight.data.mul_(-0.9)
        assert_as_plain(step, h, xs, [layer.weight])
        rate += 1
        assert_as_plain(step, h, xs, [layer.weight])
        layer.train(not layer.training)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, gradient: -gradient)


def hooked(h):
    h = h + 1
    h.register_hook(torch.neg)
    return h


def swallowed(h):
    try:
        return h.cos()
    except Exception:
        return h


def through_a_view(h):
    h = h + 1
    first = h[:, :2]
    h.mul_(2)
    return torch.cat([first, h[:, 2:]], 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda h: h.sin(), r"uses sin \(.*test_scan.py, line \d+\)"),
        (lambda h: h if (h > 0).all() else -h, "branch"),
        (lambda h: h * float(h.detach()[:, :1].sum()), "sum across the batch"),
        (lambda h: h - h.mean(0), "across the batch"),
        (lambda h: h.softmax(0), "across the batch"),
        (lambda h: h * h[:, 0], "mixes sequences"),
        (lambda h: h * h[0], "__getitem__"),
        (lambda h: h @ h, "one matrix for all steps"),
        (lambda h: torch.eye(UNITS).double().flip(0) @ h, "matmul"),
        (lambda h: torch.cat(h.chunk(2)[::-1]), "across the batch"),
        (lambda h: h.t(), "uses t "),
        (lambda h: F.layer_norm(h, h.shape), "across the batch"),
        (lambda h: h.float().double(), "float32"),
        (lambda h: torch.div(h, 0.3, rounding_mode="floor"), "rounding mode"),
        (lambda h: F.dropout(h, 0.5), "dropout in training"),
        (lambda h: h * torch.rand(UNITS), "draws random numbers"),
        (lambda h: h if random.random() < 0.5 else -h, "draws random numbers"),
        (lambda h: h * np.random.rand(), "draws random numbers"),
        (Reversed.apply, "custom autograd function"),
        (lambda h: h + Reversed.apply(torch.ones(UNITS, requires_grad=True)), "custom autograd"),
        (lambda h: torch.max(h, 1)[0][:, None] + h, "an axis"),
        (hooked, "register_hook"),
        (swallowed, "uses cos"),
        (through_a_view, "in place"),
        (lambda h: h.new_zeros(h.shape).add_(h), "in place"),
    ],
)
def test_steps_that_must_not_reach_the_kernels(function, message):
    def seeded(run):
        def call(*arguments):
            torch.manual_seed(1), random.seed(1), np.random.seed(1)
            return run(*arguments), torch.tensor([random.random(), np.random.rand()]), torch.rand(1)

        return call

    def step(h, x):
        return function(h + x).tanh(), h

    h, xs = leaf(UNITS, UNITS), leaf(STEPS, UNITS, UNITS)
    with pytest.warns(UserWarning, match=message) as caught:
        got = with_gradients(seeded(scan)(step, h, xs), [h, xs])
    assert len(caught) == 1 and caught[0].filename == __file__
    assert_match(got, with_gradients(seeded(plain)(step, h, xs), [h, xs]))


def test_writes_to_other_tensors_happen_once_for_each_step():
    h, xs = torch.zeros(BATCH, UNITS), torch.randn(STEPS, BATCH, UNITS)
    norm, count, generator = (
        nn.BatchNorm1d(UNITS),
        torch.zeros(()),
        torch.Generator().manual_seed(0),
    )
    for step in (
        lambda h, x: (norm(h + x), None),
        lambda h, x: (h + count.add_(1), None),
        lambda h, x: (h + torch.rand(1, generator=generator), None),
    ):
        with pytest.warns(UserWarning, match="changes more than its result"):
            total, _ = scan(step, h, xs)
    assert norm.num_batches_tracked == count == STEPS
    assert_match(total[0, 0], torch.rand(STEPS, generator=generator.manual_seed(0)).sum())


def test_hidden_state_gets_a_warning():
    h, xs, kept = torch.zeros(BATCH, UNITS), torch.randn(STEPS, BATCH, UNITS), []
    numbers, generator = iter(range(99)), np.random.default_rng(0)
    on_kernels(lambda h, x: (h + x * 1.0, None), h, xs)  # the same program, from an innocent step
    for step in (
        lambda h, x: (h + x * next(numbers), None),
        lambda h, x: (h + x * torch.tensor(generator.random()), None),
    ):
        for _ in range(2):
            with pytest.warns(UserWarning, match="something else on each call"):
                scan(step, h, xs)
    with pytest.warns(UserWarning, match="keeps one of its tensors"):
        scan(lambda h, x: (h + x, kept.append(x)), h, xs)
    assert_same_bits(torch.stack(kept[-STEPS:]), xs)
    with pytest.raises(RuntimeError, match="must not keep its tensors"):
        kept[0] + 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_in_a_step_is_not_taken_for_a_constant():
    layer = torch.jit.script(nn.Linear(UNITS, UNITS).double())
    with pytest.warns(UserWarning, match="plain loop"):
        arguments = leaf(BATCH, UNITS), leaf(STEPS, BATCH, UNITS)
        assert_as_plain(lambda h, x: (layer(h) + x, h), *arguments, run=scan)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(UNITS, UNITS)

    def forward(self, xs, lengths):
        def step(h, x):
            return (self.layer(h) + x).tanh(), h

        return scan(step, xs.new_zeros(xs.shape[1:]), xs, lengths=lengths)


@pytest.mark.parametrize("how", [*GRAPH_MAKERS, "compile"])
def test_tracers_get_the_loop_without_a_warning(how):
    model, xs, lengths = Model(), torch.randn(STEPS, BATCH, UNITS), torch.tensor([5, 2, 0])
    torch.compiler.reset()
    with warnings.catch_warnings(record=True) as caught:
        if how == "compile":
            graph = torch.compile(model, fullgraph=True, backend="aot_eager")
        else:
            graph = GRAPH_MAKERS[how](model, (xs, lengths))
        assert_match(graph(xs + 1, lengths.flip(0)), model(xs + 1, lengths.flip(0)))
    assert not any("cyops.torch.scan" in str(item.message) for item in caught)


@pytest.mark.filterwarnings("error")
def test_other_devices_precisions_and_empty_batches_get_it_too():
    model, xs = Model(), torch.randn(STEPS, BATCH, UNITS)
    with torch.autocast("cpu"):
        assert model(xs, None)[1].shape == xs.shape
    assert model(xs[:0], None)[1].shape == (0, BATCH, UNITS)
    assert model(xs[:, :0], [])[1].shape == (STEPS, 0, UNITS)
    gradient = torch.func.grad(lambda xs: model(xs, None)[0].sum())(xs)
    assert_match(gradient, torch.autograd.grad(model(xs.requires_grad_(), None)[0].sum(), xs)[0])
    assert model.bfloat16()(xs.bfloat16(), [1, 2, 3])[0].dtype == torch.bfloat16
    assert model.to("meta")(xs.to("meta", torch.bfloat16), None)[1].is_meta


def test_inference_mode():
    model, xs = Model(), torch.randn(STEPS, BATCH, UNITS)
    with torch.inference_mode(), cyops.profile() as report:
        got = model(xs, None)
    assert_same_bits(got, [part.detach() for part in model(xs, None)])
    assert report.rows[0][::3] == ("scan(Model.forward.<locals>.step)", True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"step": None}, TypeError, "step must be a function"),
        ({"step": lambda h, x: h}, TypeError, "must return a pair"),
        ({"step": lambda h, x: (h, 1.0)}, TypeError, "y must be a tensor"),
        ({"step": lambda h, x: (h @ torch.ones(9, 9), None)}, RuntimeError, "cannot be multiplied"),
        ({"step": lambda h, x: (h + x[:, :2], None)}, RuntimeError, "must match"),
        ({"state": 0.0}, TypeError, "state must be a tensor"),
        ({"xs": None}, ValueError, "no tensor"),
        ({"xs": [torch.ones(2, 3), torch.ones(4, 3)]}, ValueError, "same number of steps"),
        ({"lengths": [1, 2]}, ValueError, "lengths must have a length for each"),
        ({"lengths": [1, 2, 9]}, ValueError, "lengths must not exceed"),
    ],
)
def test_mistakes(change, error, message):
    call = {"step": lambda h, x: (h + x, h), "state": torch.ones(3, 4), "xs": torch.ones(5, 3, 4)}
    with pytest.raises(error, match=message):
        scan(**call | change)


@pytest.mark.filterwarnings("ignore:cyops")
def test_the_loop_keeps_lengths_from_a_step_that_changes_its_state():
    def by_key(state, x):
        state["h"] = state["h"] + x.cos()
        return state, None

    def in_place(h, x):
        h += x.cos()
        return h, None

    xs, lengths = torch.zeros(3, 2), [3, 1]
    assert scan(by_key, {"h": torch.zeros(2)}, xs, lengths=lengths)[0]["h"].tolist() == lengths
    assert scan(in_place, torch.zeros(2), xs, lengths=lengths)[0].tolist() == lengths


@pytest.mark.filterwarnings("ignore:cyops")
def test_large_whole_numbers_pass_through_exactly():
    times = 1_700_000_001 + torch.arange(4).view(2, 2)
    assert torch.equal(scan(lambda h, x: (h, x), torch.zeros(2), times)[1], times)


@pytest.mark.parametrize("last", [torch.nan, 0.0])
def test_a_last_state_that_nothing_uses_spoils_no_gradient(last):
    h, weight, scale = leaf(BATCH, UNITS), leaf(UNITS, UNITS), leaf(UNITS)
    xs = torch.rand(STEPS, BATCH, UNITS, dtype=torch.float64).index_fill(0, torch.tensor(-1), last)
    leaves = [h, weight, scale, xs.requires_grad_()]

    def step(h, x):
        return (h + (x * scale.exp()).sqrt() @ weight).tanh(), h * scale

    got, want = [with_gradients(run(step, h, xs)[1], leaves) for run in (on_kernels, plain)]
    assert all(part.isfinite().all() for part in want[1])
    assert_match(got, want)


@pytest.mark.parametrize("is_output", [True, False])
@pytest.mark.parametrize("delay", [1, 2, 3])
def test_steps_that_reach_no_result_spoil_no_gradient(delay, is_output):
    """A delay line: its outputs never see the last inputs, and its last state sees only one."""
    states, weight = [leaf(BATCH, UNITS) for _ in range(delay)], leaf(UNITS, UNITS)
    xs = torch.full((STEPS, BATCH, UNITS), torch.nan, dtype=torch.float64)
    xs[slice(STEPS - delay) if is_output else STEPS - delay] = 0.5
    leaves = [*states, weight, xs.requires_grad_()]

    def step(line, x):
        return [x.sqrt() @ weight, *[h.tanh() for h in line[:-1]]], line[-1].square()

    def gradients(run):
        last, ys = run(step, states, xs)
        return with_gradients(ys if is_output else last[-1], leaves)

    want = gradients(plain)
    assert all(part.isfinite().all() for part in want[1])
    assert_match(gradients(on_kernels), want)


def test_the_loop_computes_nothing_singular_in_the_padding():
    xs, scale = torch.tensor([[0.1, 0.6, 0], [0.1, 9, 0]]), torch.ones((), requires_grad=True)

    def slope(**options):
        def step(h, x):
            return h - x, (h - x).sqrt() * x.log() * scale

        _, ys = on_kernels(step, torch.ones(3), xs, lengths=[2, 1, 0])
        return torch.autograd.grad(ys.sum(), scale, **options)

    assert_match(slope(create_graph=True), slope())


@pytest.mark.filterwarnings("ignore:cyops")
def test_checkpoints_round_a_scan_and_within_its_step():
    h, xs, rate = leaf(BATCH, UNITS), leaf(STEPS, BATCH, UNITS), leaf(UNITS)

    def step(h, x):
        return (h * rate.exp() + x).tanh(), h

    def outer(step, h, xs):
        return checkpoint(on_kernels, step, h, xs, use_reentrant=False)

    assert_as_plain(step, h, xs, [rate], run=outer)
    assert_as_plain(lambda h, x: checkpoint(step, h, x, use_reentrant=False), h, xs, [rate], scan)


@pytest.mark.filterwarnings("ignore:cyops")
def test_a_mask_that_the_step_draws_once_differs_from_scan_to_scan():
    def masks(run):
        torch.manual_seed(0)
        found = [[], []]
        for kept in found:

            def step(h, x, kept=kept):
                kept[:] = kept or [torch.rand(h.shape)]
                return h * kept[0] + x, None

            run(step, torch.ones(BATCH), torch.ones(STEPS, BATCH))
        return found

    assert_same_bits(masks(scan), masks(plain))


def test_a_hook_that_comes_later_is_noticed():
    model, xs, seen = Model(), torch.randn(STEPS, BATCH, UNITS), []
    model(xs, None)
    model.layer.register_forward_hook(lambda _, __, y: seen.append(y))
    with pytest.warns(UserWarning, match="keeps one of its tensors"):
        model(xs, None)
    assert [type(y) for y in seen[-STEPS:]] == [torch.Tensor] * STEPS


def test_the_first_state_may_take_the_last_and_constants_want_no_gradient():
    h, xs, count = torch.zeros(BATCH, UNITS), leaf(STEPS, BATCH, UNITS), torch.zeros(BATCH).double()

    def step(state, x):
        return ((state[0] + x).tanh(), state[1] + 1), (state[0], x.detach())

    (last, count), (ys, copies) = on_kernels(step, (h := h.double(), count), xs)
    h.copy_(last.detach())
    ys.sum().backward()
    assert xs.grad.any() and not (count.requires_grad or copies.requires_grad)
