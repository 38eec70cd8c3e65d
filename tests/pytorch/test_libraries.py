"""transformers' Mambas and pytorch-crf's CRF, under `convert` and under `enable`."""

import pickle
from copy import deepcopy

import pytest

pytest.importorskip("torchcrf")
pytest.importorskip("transformers")

import torch
import torchcrf
import transformers
from support import assert_close
from support.switch import enabled, on_cyops, places
from support.torch_models import assert_match

import cyops
from cyops.torch import convert, quantize, revert
from cyops.torch._libraries import seams

SIZES = {"vocab_size": 50, "hidden_size": 16, "state_size": 4, "num_hidden_layers": 2}
HEADS = {"num_heads": 4, "head_dim": 8, "chunk_size": 4, "time_step_limit": (0.0, 0.05)}
CONFIGS = {
    "mamba": lambda: transformers.MambaConfig(**SIZES),
    "mamba-biases": lambda: transformers.MambaConfig(**SIZES, use_bias=True, use_conv_bias=False),
    "mamba2": lambda: transformers.Mamba2Config(**SIZES, **HEADS, n_groups=1),
    "mamba2-groups": lambda: transformers.Mamba2Config(**SIZES, **HEADS, n_groups=2),
}
TOKENS = torch.randint(3, 50, (3, 9), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(9) >= torch.tensor([[0], [4], [8]])).long()
every_mamba = pytest.mark.parametrize("name", CONFIGS)


def language_model(name):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]())
    with torch.no_grad():  # so that the state matters to the logits
        for key, weight in model.named_parameters():
            weight += torch.randn_like(weight) * (0.3 if "mixer" in key else 0)
    return model.eval()


@pytest.fixture(params=["convert", "enable"])
def ours(request):
    """Calls a function on a model, all of which must run on cyops."""

    def run(function, model):
        if request.param == "enable":
            return on_cyops(function, model)
        model = convert(deepcopy(model))
        with cyops.profile() as report:
            results = function(model)
        assert report.rows and all(row.on_cyops for row in report.rows), report
        return results

    return run


@every_mamba
def test_training_with_a_mask_in_front(ours, name):
    def train(model):
        output = model.train()(TOKENS, attention_mask=MASK, labels=TOKENS, use_cache=False)
        return output.logits, torch.autograd.grad(output.loss, [*model.parameters()])

    model = language_model(name)
    assert_match(ours(train, model), train(model))


@every_mamba
@pytest.mark.parametrize("beams", [1, 2])
def test_generation(ours, name, beams):
    def generate(model):
        options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
        return model.generate(TOKENS, attention_mask=MASK, num_beams=beams, **options)

    model = language_model(name)
    got, want = ours(generate, model), generate(model)
    assert torch.equal(got.sequences, want.sequences)
    assert_match(got.logits, want.logits)


@every_mamba
def test_a_cache_takes_pieces_of_any_length(ours, name):
    @torch.no_grad()
    def stream(model):
        cache = transformers.DynamicCache(config=model.config)
        pieces = TOKENS.split([1, 2, 1, 5], 1)
        logits = [model(piece, cache=cache, use_cache=True).logits for piece in pieces]
        return logits, [cache.get_recurrent_state(1, 0), cache.get_conv_state(1, 0)]

    model = language_model(name)
    assert_match(ours(stream, model), stream(model))


@every_mamba
def test_autocast(ours, name):
    @torch.no_grad()
    def hidden(model):
        with torch.autocast("cpu"):
            return model.backbone.layers[0].mixer(model.backbone.embeddings(TOKENS))

    model = language_model(name)
    got, want = ours(hidden, model), hidden(model)
    assert got.dtype == want.dtype
    assert_close(got.float(), want.float(), 2**-5)


@every_mamba
def test_a_converted_model_pickles_saves_compiles_and_reverts(name, tmp_path):
    model = language_model(name)
    converted, want = convert(deepcopy(model)), model(TOKENS).logits
    assert "cyops=float" in str(converted) and [*converted.state_dict()] == [*model.state_dict()]
    converted.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for other in (pickle.loads(pickle.dumps(converted)), loaded):
        assert_match(other(TOKENS).logits, want)
    mixer, x = converted.backbone.layers[0].mixer, torch.randn(2, 5, 16)
    torch.compiler.reset()
    assert_match(torch.compile(mixer, fullgraph=True, backend="aot_eager")(x), mixer(x))
    assert [*map(type, revert(converted).modules())] == [*map(type, model.modules())]


def test_quantize_converts_the_mixers_and_keeps_the_tied_head(tmp_path):
    config = transformers.MambaConfig(**SIZES | {"vocab_size": 256, "hidden_size": 256})
    model = transformers.MambaForCausalLM(config).eval()
    frozen = quantize(deepcopy(model), "int16", linear=True)
    with torch.no_grad(), cyops.profile() as report:
        got = frozen(TOKENS).logits
    assert_close(got, model(TOKENS).logits.detach(), 1e-3)
    assert places(report) == {"float32", "frozen int16"}
    assert frozen.lm_head.weight is frozen.backbone.embeddings.weight
    frozen.save_pretrained(tmp_path)
    loaded = transformers.MambaForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def tagging(batch_first):
    torch.manual_seed(0)
    emissions, tags = torch.randn(3, 9, 5, requires_grad=True), TOKENS % 5
    batch = [emissions, tags, MASK.flip(1).bool()]
    return torchcrf.CRF(5, batch_first), [x if batch_first else x.transpose(0, 1) for x in batch]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
def test_crf(ours, batch_first, reduction):
    crf, (emissions, tags, mask) = tagging(batch_first)

    def run(crf):
        scores = crf(emissions, tags, mask=mask, reduction=reduction), crf(emissions, tags)
        leaves = [emissions, *crf.parameters()]
        gradients = torch.autograd.grad(scores[0].sum() + scores[1], leaves)
        return (scores, gradients), crf.decode(emissions, mask), crf.decode(emissions)

    got, want = ours(run, crf), run(crf)
    assert_match(got[0], want[0])
    assert got[1:] == want[1:]


def test_crf_calls_that_ours_would_read_otherwise_stay_with_the_library():
    crf, (emissions, tags, mask) = tagging(True)
    gaps, converted = mask & (torch.arange(9) != 2), convert(deepcopy(crf))
    assert torch.equal(converted(emissions, tags, gaps), crf(emissions, tags, gaps))
    assert torch.equal(converted(emissions, tags - 5, mask), crf(emissions, tags - 5, mask))
    assert converted.decode(emissions, gaps) == crf.decode(emissions, gaps)
    assert converted.decode(emissions - torch.inf) == crf.decode(emissions - torch.inf)
    with pytest.raises(ValueError, match="first timestep"):
        converted(emissions, tags, ~mask)
    with pytest.raises(ValueError, match="invalid reduction"):
        converted(emissions, tags, reduction="all")
    assert str(converted) == "CRF(num_tags=5, cyops=float)"


def test_crf_scores_may_change_before_the_backward_pass_or_forbid_the_path(ours):
    crf, (emissions, tags, mask) = tagging(True)

    def run(crf):
        crf, scores = deepcopy(crf), emissions + 0
        loss = crf(scores, tags, mask)
        scores[~mask] = 0
        with torch.no_grad():
            crf.transitions[tags[0, 0], tags[0, 1]] = -torch.inf
        return crf, torch.autograd.grad(loss, [emissions, *crf.parameters()])

    forbidding, want = run(crf)
    assert_match(ours(run, crf)[1], want)
    slopes = [
        torch.autograd.grad(module(emissions[:1], tags[:1]), module.start_transitions)
        for module in (convert(deepcopy(forbidding)), forbidding)
    ]
    assert_match(*slopes)


class Unnormalised(torchcrf.CRF):
    def _compute_normalizer(self, emissions, mask):
        return 0


def test_a_subclass_with_its_own_maths_is_left_alone():
    (_, batch), crf = tagging(True), Unnormalised(5, True)
    want = crf(*batch)
    with pytest.warns(UserWarning, match="overrides _compute_normalizer"):
        assert type(convert(crf, subclasses=True)) is Unnormalised
    with enabled() as report:
        assert torch.equal(crf(*batch), want)
    assert "overrides _compute_normalizer" in str(report)


def test_an_unknown_version_is_left_alone_and_named(monkeypatch, request):
    monkeypatch.setattr(seams, "checksum", lambda seam: seam.checksum + (seam.name == "CRF"))
    seams.unknown_version.cache_clear()
    request.addfinalizer(seams.unknown_version.cache_clear)
    (crf, batch), own = tagging(True), torchcrf.CRF.forward
    with pytest.warns(UserWarning, match="model .torchcrf.CRF.: its source is not that of"):
        assert type(convert(crf)) is torchcrf.CRF
    with cyops.profile(), pytest.warns(UserWarning, match="leaves CRF"), enabled() as report:
        crf(*batch)
    assert not report.rows[0].on_cyops and torchcrf.CRF.forward is own
