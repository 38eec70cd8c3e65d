"""The scans on tensors: the kernels' bits, and the same results from standard operators."""

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from support import assert_same_bits
from support.kernel_calls import kernels_reached
from support.scans import BY_ROW, OPTIONAL, selective_case
from support.torch_models import assert_match, wavy_loss
from torch.utils.flop_counter import FlopCounterMode

import cyops
from cyops.torch import linear_scan, selective_scan, selective_scan_fn

pytestmark = pytest.mark.filterwarnings("ignore")

LENGTHS = [3, 0, 5]
every_form = pytest.mark.parametrize("form", ["ragged", "single", "time-first", "batch-first"])


def arguments(form="ragged", given=OPTIONAL, channels=4):
    case, _ = selective_case([8] if form == "single" else LENGTHS, channels, 2, given=given)
    case |= {"lod": None} if form == "single" else {}
    if form.endswith("first"):
        options = {"batch_first": form == "batch-first"}
        for name in case.keys() & BY_ROW:
            case[name] = cyops.pad(case[name], LENGTHS, value=np.nan, **options)
        case |= options
    return {
        name: torch.tensor(value, requires_grad=True) if isinstance(value, np.ndarray) else value
        for name, value in case.items()
    }


def linear_arguments(form, reverse):
    case = arguments(form)
    state = case["state"][..., 0].detach().requires_grad_()
    others = {name: case[name] for name in case.keys() & {"lod", "batch_first"}}
    return {"a": case["z"], "b": case["u"], "state": state, "reverse": reverse, **others}


def tensors_of(case):
    return {name: value for name, value in case.items() if torch.is_tensor(value)}


def both_passes(function, case):
    results = function(**case)
    return *results, *torch.autograd.grad(wavy_loss(results), [*tensors_of(case).values()])


def check_every_route(function, case):
    got = both_passes(function, case)
    arrays = case | {name: x.detach().numpy() for name, x in tensors_of(case).items()}
    want = getattr(cyops, function.__name__)(**arrays)
    assert_same_bits([x.detach() for x in got[:2]], want)
    with FlopCounterMode(display=False):
        assert not kernels_reached(function, **case)
        assert_match(both_passes(function, case), got)
    on_meta = function(**case | {name: x.to("meta") for name, x in tensors_of(case).items()})
    assert [(x.is_meta, x.shape) for x in on_meta] == [(True, x.shape) for x in want]


@every_form
@pytest.mark.parametrize("reverse", [False, True])
def test_linear_scan(form, reverse):
    check_every_route(linear_scan, linear_arguments(form, reverse))


@every_form
@pytest.mark.parametrize("given", [OPTIONAL, (), ("z",)])
def test_selective_scan(form, given):
    check_every_route(selective_scan, arguments(form, given))


@pytest.mark.parametrize("function", [linear_scan, selective_scan])
class TestBothScans:
    @pytest.fixture
    def case(self, function):
        return linear_arguments("ragged", True) if function is linear_scan else arguments()

    def test_first_and_second_derivatives(self, function, case):
        leaves = tensors_of(case)

        def call(*values):
            return function(**case | dict(zip(leaves, values, strict=True)))

        assert torch.autograd.gradcheck(call, [*leaves.values()], fast_mode=True)
        assert torch.autograd.gradgradcheck(call, [*leaves.values()], fast_mode=True)

    def test_a_loss_of_the_state_alone(self, function, case):
        assert torch.autograd.gradcheck(
            lambda state: function(**case | {"state": state})[1], case["state"]
        )

    def test_compiled_graphs_run_the_kernels(self, function, case):
        torch.compiler.reset()
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        with torch.profiler.profile() as profile:
            got = both_passes(compiled, case)
        torch.testing.assert_close(got, both_passes(function, case), rtol=0, atol=0)
        assert f"cyops::{function.__name__}_backward" in {event.name for event in profile.events()}

    def test_an_exported_graph_follows_its_lengths(self, function, case):
        class Model(torch.nn.Module):
            def forward(self, tensors, lod):
                return function(**case | tensors | {"lod": lod})

        tensors = {name: x.detach() for name, x in tensors_of(case).items()}
        graph = torch.export.export(Model(), (tensors, torch.tensor(LENGTHS)), strict=False)
        assert "ops.cyops" not in str(graph.graph)
        lengths = torch.tensor([1, 7, 0])
        assert_match(graph.module()(tensors, lengths), Model()(tensors, lengths))

    def test_half_precision_is_widened(self, function, case):
        narrow = {name: x.bfloat16() for name, x in tensors_of(case).items()}
        wide = {name: x.float() for name, x in narrow.items()}
        assert_match(function(**case | narrow), function(**case | wide))

    def test_bad_arguments(self, function, case):
        for name, x in tensors_of(case).items():
            with pytest.raises(TypeError, match=f"^{name} must be a tensor of real.*complex"):
                function(**case | {name: x.cdouble()})
            with pytest.raises(ValueError, match=r"^\w+ must (have shape|be)"):
                function(**case | {name: x[1:]})
        for device in ("cpu", "meta"):
            moved = {name: x.to(device) for name, x in tensors_of(case).items()}
            with pytest.raises(ValueError, match="lod must sum to the 8 rows"):
                function(**case | moved | {"lod": [1, 2, 3]})


@pytest.mark.parametrize("softplus", [False, True])
@pytest.mark.parametrize("form", ["ragged", "time-first"])
@pytest.mark.parametrize(("name", "value"), [("A", -torch.inf), ("state", torch.inf)])
def test_padding_adds_no_nan_to_a_graph_of_gradients(name, value, form, softplus):
    case = arguments(form, ("state",)) | {"delta_softplus": softplus}
    case["delta"].detach().abs_()
    case[name].detach()[1, 0] = value  # the second sequence is all padding
    leaves = [*tensors_of(case).values()]
    want, got = [
        torch.autograd.grad(selective_scan(**case)[0].sum(), leaves, create_graph=create_graph)
        for create_graph in (False, True)
    ]
    torch.testing.assert_close(got, want, equal_nan=True)


def test_a_graph_of_gradients_has_zeros_for_what_the_loss_does_not_use():
    case = {name: x.detach() if torch.is_tensor(x) else x for name, x in arguments().items()}
    C, (a, b) = case["C"].requires_grad_(), [torch.ones(0, 2, requires_grad=True) for _ in "ab"]
    assert not torch.autograd.grad(selective_scan(**case)[1].sum(), C, create_graph=True)[0].any()
    gradients = torch.autograd.grad(linear_scan(a, b)[0].sum(), (a, b), create_graph=True)
    assert [gradient.shape for gradient in gradients] == [(0, 2)] * 2


@pytest.mark.parametrize("lod", [np.array(LENGTHS, ">i4"), [*np.uint64(LENGTHS)], [LENGTHS]])
def test_other_forms_of_lod(lod):
    case = arguments()
    assert_match(selective_scan(**case | {"lod": lod}), selective_scan(**case))


def test_symbolic_trace():
    case = arguments()
    lod, _ = case.pop("lod"), case.pop("delta_softplus")
    u, delta, A, B, C = map(case.pop, ["u", "delta", "A", "B", "C"])

    def call(u, delta, A, B, C, z):
        return linear_scan(z, selective_scan(u, lod, delta, A, B, C, z=z)[0], lod)

    inputs = u, delta, A, B, C, case["z"]
    assert_match(torch.fx.symbolic_trace(call)(*inputs), call(*inputs))


def by_channel(x, channels, steps):
    """mamba_ssm's B or C as (batch, channels, N, steps)."""
    if x.ndim == 2:
        return x[None, :, :, None].expand(-1, -1, -1, steps)
    x = x.unsqueeze(1) if x.ndim == 3 else x
    return x.repeat_interleave(channels // x.shape[1], 1)


FORMS = [(2, 3, 5), (2, 2, 3, 5), (2, 3, 3, 5), (6, 3)]


@pytest.mark.parametrize("B", FORMS, ids=str)
@pytest.mark.parametrize("C", FORMS, ids=str)
def test_mamba_ssms_function(B, C):
    torch.manual_seed(0)
    shapes = [(2, 6, 5), (2, 6, 5), (6, 3), B, C, (6,), (2, 6, 5), (6,)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    u, delta, A, B, C, D, z, bias = inputs
    A.detach().abs_().neg_()
    d, h, readouts = torch.nn.functional.softplus(delta + bias[:, None]), 0, []
    for t in range(5):
        drive = (d * u)[..., t, None] * by_channel(B, 6, 5)[..., t]
        h = (d[..., t, None] * A).exp() * h + drive
        readouts.append((h * by_channel(C, 6, 5)[..., t]).sum(2))
    want = (torch.stack(readouts, 2) + D[:, None] * u) * z * z.sigmoid(), h
    got = selective_scan_fn(*inputs, True, True)
    assert got[0].is_contiguous()
    assert_match(*[(r, torch.autograd.grad(wavy_loss(r), inputs)) for r in (got, want)])


def test_mamba_ssms_function_compiles():
    torch.compiler.reset()
    u, A, B = torch.randn(2, 6, 5), -torch.ones(6, 3), torch.randn(2, 2, 3, 5)
    compiled = torch.compile(selective_scan_fn, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(u, u, A, B, B, z=u), selective_scan_fn(u, u, A, B, B, z=u))


def test_mamba_ssms_function_keeps_the_dtype_of_u_and_checks_shapes():
    u, A, B = torch.ones(2, 6, 5, dtype=torch.float16), -torch.ones(6, 3), torch.ones(2, 3, 5)
    assert selective_scan_fn(u, u, A, B, B).dtype == torch.float16
    for wrong in (torch.ones(2, 4, 3, 5), torch.ones(2, 5, 3), torch.ones(2, 4, 5)):
        with pytest.raises(ValueError, match=r"^C must"):
            selective_scan_fn(u, u, A, B, wrong)
    with pytest.raises(ValueError, match=r"^D must have shape \(channels,\)"):
        selective_scan_fn(u, u, A, B, B, torch.ones(7))
    with pytest.raises(TypeError, match=r"^A must be a tensor of real"):
        selective_scan_fn(u, u, A.cfloat(), B, B)
