"""Products in 16 bits through the modules: by `convert`, under autocast and when compiled."""

import copy
import pickle

import pytest
from support import assert_same_bits

import cyops
from cyops._kernels import FLOAT32

torch = pytest.importorskip("torch")
pytest.importorskip("cyops.torch")
pytestmark = pytest.mark.skipif(not FLOAT32.shorts_are_faster, reason="this CPU never rounds")


def new_problem(kind="LSTM", steps=25, batch=8, **options):
    torch.manual_seed(0)
    return getattr(torch.nn, kind)(70, 100, 2, **options), torch.randn(steps, batch, 70)


def both_passes(module, x, call=None):
    x = x.clone().requires_grad_()
    y = (module if call is None else call)(x)[0]
    gradients = torch.autograd.grad(y, [x, *module.parameters()], torch.ones_like(y))
    return [tensor.detach().numpy() for tensor in (y, *gradients)]


def in_numpy(module, x, precision):
    layer = getattr(cyops, module.mode).from_torch(module.state_dict())
    y, _, backward = layer.vjp(x.numpy(), precision=precision)
    gradients = backward(y * 0 + 1)
    return [y, gradients.x, *(gradients.weights[name] for name in module.state_dict())]


@pytest.mark.parametrize(("steps", "batch"), [(25, 8), (1, 200)])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_converted_module_has_the_bits_of_vjp(kind, steps, batch):
    module, x = new_problem(kind, steps, batch)
    cyops.torch.convert(module, precision="int16")
    want = in_numpy(module, x, "int16")
    assert (want[0] != in_numpy(module, x, None)[0]).any()
    assert_same_bits(both_passes(module, x), want)
    with torch.no_grad():
        assert_same_bits(module(x)[0], want[0])
        module.weight_hh_l0.data.mul_(0.5)  # which no counter of PyTorch's shows
        assert_same_bits(module(x)[0], in_numpy(module, x, "int16")[0])


@pytest.mark.parametrize("is_compiled", [False, True])
@torch._dynamo.config.patch(allow_rnn=True)
def test_autocast_rounds_both_passes_although_it_ends_between_them(is_compiled):
    module, x = new_problem(bidirectional=True)
    cyops.torch.convert(module)
    torch.compiler.reset()
    call = torch.compile(module, fullgraph=True, backend="aot_eager") if is_compiled else module
    under_autocast = torch.autocast("cpu")(lambda x: call(x))
    assert_same_bits(both_passes(module, x, under_autocast), in_numpy(module, x, "int16"))
    assert_same_bits(both_passes(module, x, call), in_numpy(module, x, None))
    cyops.torch.convert(module, precision=torch.int16)
    assert_same_bits(both_passes(module, x, call), in_numpy(module, x, "int16"))


@torch._dynamo.config.patch(allow_rnn=True)
def test_a_compiled_module_follows_a_change_of_precision():
    module, x = new_problem()
    torch.compiler.reset()
    compiled = torch.compile(cyops.torch.convert(module), fullgraph=True, backend="aot_eager")
    for precision in (None, "int16", "float32"):
        cyops.torch.convert(module, precision=precision)
        assert_same_bits(both_passes(module, x, compiled), in_numpy(module, x, precision))


def test_the_precision_stays_until_it_is_taken_back():
    module, x = new_problem()
    rounded, exact = (in_numpy(module, x, precision) for precision in ("int16", None))
    convert = cyops.torch.convert
    convert(convert(convert(module), precision="int16"))
    for same in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_same_bits(both_passes(same, x), rounded)
    assert_same_bits(both_passes(convert(copy.deepcopy(module), precision="float32"), x), exact)
    assert_same_bits(both_passes(convert(cyops.torch.revert(module)), x), exact)


def test_a_wrong_precision_changes_nothing():
    module, _ = new_problem()
    with pytest.raises(ValueError, match="precision must be one of int16, float32"):
        cyops.torch.convert(module, precision=torch.bfloat16)
    assert type(module) is torch.nn.LSTM


def test_float64_and_frozen_modules_stay_as_they_are():
    module, x = new_problem()
    frozen = cyops.torch.quantize(copy.deepcopy(module), "float32")
    for same, rows in [(frozen, x), (cyops.torch.convert(module.double()), x.double())]:
        with torch.no_grad():
            want = same(rows)[0]
            assert_same_bits(cyops.torch.convert(same, precision="int16")(rows)[0], want)
