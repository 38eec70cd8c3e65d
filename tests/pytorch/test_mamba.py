"""The Mamba block against mambapy's and transformers', and against itself in other forms."""

import copy
import io
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

pytest.importorskip("torch")

import torch
from support.torch_models import assert_match, wavy_loss
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.utils import prune

from cyops.torch import Mamba

pytestmark = pytest.mark.filterwarnings("ignore")

SIZES = [
    {"d_state": 16, "d_conv": 4, "expand": 2, "bias": False, "conv_bias": True},
    {"d_state": 5, "d_conv": 2, "expand": 3, "bias": True, "conv_bias": False},
]
both_sizes = pytest.mark.parametrize("sizes", SIZES, ids=["default", "odd"])
LENGTHS = [7, 0, 2]


def block(**options):
    """With weights that make the state count."""
    torch.manual_seed(0)
    module = Mamba(20, **{"layer_idx": 0, "dt_max": 1.0} | options)
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.2 * torch.randn_like(weight)
    return module


def both_passes(module, x, call=None):
    x, weights = x.detach().requires_grad_(), dict(sorted(module.named_parameters()))
    y = (call or module)(x)
    return y, torch.autograd.grad(wavy_loss(y), [x, *weights.values()])


def new_cache(offset=0):
    return SimpleNamespace(seqlen_offset=offset, key_value_memory_dict={})


@both_sizes
def test_against_mambapy(sizes):
    peer = pytest.importorskip("mambapy.mamba")
    options = {name.replace("expand", "expand_factor"): value for name, value in sizes.items()}
    ours, theirs = block(**sizes), peer.MambaBlock(peer.MambaConfig(20, 1, **options))
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(3, 37, 20)
    assert_match(both_passes(ours, x), both_passes(theirs, x))

    cache = ours.allocate_inference_cache(3, 9)
    their_cache = None, cache[0][..., 1:].clone()
    for frame in x.unbind(1):
        y, *states = ours.step(frame[:, None], *cache)
        want, their_cache = theirs.step(frame, their_cache)
        assert states[0] is cache[0] and states[1] is cache[1]
        assert_match(
            [y[:, 0], cache[1], cache[0][..., 1:]], [t.detach() for t in (want, *their_cache)]
        )


@both_sizes
def test_against_transformers(sizes):
    transformers = pytest.importorskip("transformers")
    names = ["state_size", "conv_kernel", "expand", "use_bias", "use_conv_bias"]
    options = dict(zip(names, sizes.values(), strict=True))
    config = transformers.MambaConfig(hidden_size=20, num_hidden_layers=1, **options)
    ours, theirs = block(**sizes), transformers.models.mamba.modeling_mamba.MambaMixer(config, 0)
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(3, 9, 20)
    assert_match(both_passes(ours, x), both_passes(theirs, x))

    cache, their_cache = new_cache(), transformers.DynamicCache(config=config)
    with torch.no_grad():
        for chunk in x.split([6, 1, 1, 1], 1):
            assert_match(ours(chunk, cache), theirs(chunk, their_cache))
            cache.seqlen_offset += chunk.shape[1]


def test_it_starts_as_mamba_ssms_does():
    torch.manual_seed(0)
    module = Mamba(200, dtype=torch.float64, dt_scale=2, dt_min=1e-5)
    shapes = {name: tuple(weight.shape) for name, weight in module.state_dict().items()}
    assert list(shapes.items()) == [
        ("A_log", (400, 16)),
        ("D", (400,)),
        ("in_proj.weight", (800, 200)),
        ("conv1d.weight", (400, 1, 4)),
        ("conv1d.bias", (400,)),
        ("x_proj.weight", (45, 400)),
        ("dt_proj.weight", (400, 13)),
        ("dt_proj.bias", (400,)),
        ("out_proj.weight", (200, 400)),
    ]
    assert_match(module.A_log.exp(), torch.arange(1.0, 17).expand(400, -1))
    assert_match(module.D, torch.ones(400))
    powers = functional.softplus(module.dt_proj.bias).log10().detach()
    assert powers.quantile(torch.tensor([0, 0.2, 0.5, 1]).double()).tolist() == pytest.approx(
        [-4, -4, -3, -1], abs=0.25
    )
    assert module.dt_proj.weight.abs().max().item() == pytest.approx(2 / 13**0.5, 0.01)
    assert (Mamba(16, dt_init="constant").dt_proj.weight == 1).all()
    assert module.dt_proj.bias._no_reinit and module.A_log._no_weight_decay
    assert module(torch.ones(1, 2, 200).double()).dtype == torch.float64


@both_sizes
@pytest.mark.parametrize("standard", [False, True])
def test_lengths_leave_the_padding_out(sizes, standard):
    module, x = block(**sizes).double(), torch.randn(3, 8, 20).double()
    x[torch.arange(8) >= torch.tensor(LENGTHS)[:, None]] = torch.nan

    def one_by_one(x):
        parts = [module(x[n : n + 1, :length]) for n, length in enumerate(LENGTHS)]
        return torch.cat([functional.pad(y, (0, 0, 0, 8 - y.shape[1])) for y in parts])

    want = both_passes(module, x, one_by_one)
    with forward_ad.dual_level() if standard else nullcontext():
        assert_match(both_passes(module, x, lambda x: module(x, lengths=LENGTHS)), want)


@both_sizes
def test_a_cache_goes_on_from_each_sequences_own_end(sizes):
    module, x, cache = block(**sizes), torch.randn(3, 12, 20), new_cache()
    whole = module(x).detach()
    module(torch.randn(3, 5, 20), cache)  # which the next call forgets, as its offset is 0
    module(x, cache, lengths=torch.tensor(LENGTHS))
    cache.seqlen_offset = 7
    rows = torch.arange(3)[:, None], torch.tensor(LENGTHS)[:, None] + torch.arange(5)
    y = module(x[rows], cache)
    assert_match(y, whole[rows])
    y.sum().backward()
    assert not any(state.requires_grad for state in cache.key_value_memory_dict[0])


def test_tracers_and_compilers():
    module, x, lengths = block(), torch.randn(3, 7, 20), torch.tensor(LENGTHS)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mamba = module

        def forward(self, x, lengths):
            return self.mamba(x, lengths=lengths) + self.mamba(x)

    torch.compiler.reset()
    model, other = Model(), torch.tensor([1, 7, 4])
    want = both_passes(module, x, lambda x: model(x, other))
    for graph in (
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        torch.jit.trace(model, (x, lengths)),
        torch.fx.symbolic_trace(model),
    ):
        assert_match(both_passes(module, x, lambda x, graph=graph: graph(x, other)), want)
    exported = torch.export.export(model, (x, lengths), strict=False)
    assert "ops.cyops" not in str(exported.graph)
    assert_match(exported.module()(x, other), want[0].detach())


def test_other_devices_and_precisions():
    module, x = block(), torch.randn(3, 7, 20)
    on_meta = copy.deepcopy(module).to("meta")
    assert on_meta(x.to("meta"), new_cache(), lengths=LENGTHS).shape == x.shape
    want = module(x)
    with torch.autocast("cpu"):
        under_autocast = module(x, lengths=[7] * 3)
    for y in (under_autocast, module.bfloat16()(x.bfloat16())):
        assert y.dtype == torch.bfloat16 and (y - want).norm() < 0.05 * want.norm()


def test_it_pickles_by_its_public_name():
    module, x, file = block(), torch.randn(1, 3, 20), io.BytesIO()
    torch.save(module, file)
    assert b"_mamba" not in file.getvalue()
    file.seek(0)
    assert_match(torch.load(file, weights_only=False)(x), module(x).detach())


def test_bad_calls_leave_the_cache_alone():
    module, x = block(), torch.ones(2, 3, 20)
    cache = module.allocate_inference_cache(3, 9)
    with pytest.raises(ValueError, match=r"the cache must have shape \(2, 40, 4\)"):
        module.step(x, *cache)
    assert not cache[0].any() and not cache[1].any()
    with pytest.raises(ValueError, match=r"hidden_states must have shape \(batch, steps, 20\)"):
        module(x[0])
    with pytest.raises(ValueError, match="lengths must not exceed the 3 padded steps"):
        module(x, lengths=[4, 1])
    with pytest.raises(TypeError, match="pass lengths by its name"):
        module(x, None, [3, 1])
    with pytest.raises(ValueError, match="needs a layer_idx"):
        Mamba(20)(x, new_cache())


def pruned(module):
    prune.l1_unstructured(module.conv1d, "weight", 0.5)
    module.load_state_dict({"conv1d.weight_orig": -module.conv1d.weight_orig}, strict=False)


def wrapped(module):
    module.conv1d.__class__ = type(
        "Doubled", (torch.nn.Conv1d,), {"forward": lambda m, x: 2 * torch.nn.Conv1d.forward(m, x)}
    )


def hooked(module):
    module.conv1d.register_forward_hook(lambda _, __, y: 2 * y)


@pytest.mark.parametrize("change", [pruned, wrapped, hooked])
def test_a_convolution_that_is_more_than_its_weights_is_called(change):
    peer = pytest.importorskip("mambapy.mamba")
    ours, theirs, x = block(), peer.MambaBlock(peer.MambaConfig(20, 1)), torch.randn(3, 7, 20)
    theirs.load_state_dict(ours.state_dict())
    change(ours)
    change(theirs)
    assert_match(both_passes(ours, x), both_passes(theirs, x))
    assert_match(ours(x, lengths=LENGTHS)[2, :2], theirs(x)[2, :2])
    assert ours(x[:, :0]).shape == (3, 0, 20)
    assert_match(ours.step(x, *ours.allocate_inference_cache(3))[0], theirs(x))


def test_a_subclasss_step_serves_inference_params_as_in_mamba_ssm():
    module, x = block(), torch.ones(1, 1, 20)
    module.__class__ = type("Silent", (Mamba,), {"step": lambda _, x, *cache: (0 * x, *cache)})
    assert module(x, new_cache()).any() and not module(x, new_cache(1)).any()


@pytest.mark.slow
def test_other_libraries_calls_are_told_what_to_do():
    transformers, peer = map(pytest.importorskip, ["transformers", "mambapy.mamba"])
    x = torch.ones(2, 3, 20)
    model = transformers.MambaModel(transformers.MambaConfig(hidden_size=20, num_hidden_layers=1))
    model.layers[0].mixer = block()
    with pytest.raises(TypeError, match="cannot be the mixer of a transformers block"):
        model(inputs_embeds=x)
    with pytest.raises(TypeError, match=r"In place of a mask.*pass lengths"):
        block()(x, torch.ones(2, 3))
    model = peer.Mamba(peer.MambaConfig(20, 1))
    model.layers[0].mixer = block()
    with pytest.raises(TypeError, match="into mambapy's MambaBlock"):
        model.step(x[:, 0], [(None, torch.zeros(2, 40, 3))])
