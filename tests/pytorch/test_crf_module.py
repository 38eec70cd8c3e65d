"""cyops.torch.CRF, on the kernels and off them."""

import pickle
import re
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from support.kernel_calls import kernel_calls
from support.torch_models import TRACERS, assert_match, both_dtypes, wavy_loss
from torch.utils.flop_counter import FlopCounterMode

import cyops
from cyops.torch import CRF

pytestmark = pytest.mark.filterwarnings("ignore")

BEHIND = torch.arange(6)[:, None] < torch.tensor([2, 6, 1, 4])
ANYWHERE = torch.tensor([[0, 0, 1, 1, 0, 1], [1] * 6, [0] * 6, [1, 0, 0, 1, 1, 0]]).t().bool()


def example(dtype=torch.float64, batch_first=False, mask=BEHIND):
    torch.manual_seed(0)
    crf = CRF(5, batch_first).to(dtype)
    for scores in crf.parameters():
        torch.nn.init.normal_(scores)
    inputs = [torch.randn(6, 4, 5, dtype=dtype), torch.randint(5, (6, 4)), mask]
    emissions, *rest = [x.transpose(0, 1) if batch_first and x is not None else x for x in inputs]
    return crf, emissions.requires_grad_(), *rest


def both_passes(crf, emissions, *arguments, call=None):
    result = (call or crf)(emissions, *arguments)
    loss = wavy_loss(result.nan_to_num(neginf=0)) + result.clamp(min=-1e3).sum()
    return result, torch.autograd.grad(loss, [emissions, *crf.parameters()])


def followed(function, *arguments):
    with FlopCounterMode(display=False):
        return function(*arguments)


@both_dtypes
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("mask", [None, BEHIND, BEHIND.byte()], ids=["none", "bool", "byte"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "token_mean"])
def test_against_pytorch_crf(dtype, batch_first, mask, reduction):
    torchcrf = pytest.importorskip("torchcrf")
    ours, emissions, tags, mask = example(dtype, batch_first, mask)
    theirs = torchcrf.CRF(5, batch_first).to(dtype)
    theirs.load_state_dict(ours.state_dict())
    their_mask = torch.ones_like(tags, dtype=torch.bool) if mask is None else mask.bool()
    got = both_passes(ours, emissions, tags, mask, reduction)
    assert_match(got, both_passes(theirs, emissions, tags, their_mask, reduction))
    assert ours.decode(emissions, mask) == theirs.decode(emissions, their_mask)


def test_a_seed_gives_pytorch_crfs_parameters():
    torchcrf = pytest.importorskip("torchcrf")
    ours, theirs = [(torch.manual_seed(0), kind(4))[1] for kind in (CRF, torchcrf.CRF)]
    assert [*ours.state_dict()] == [*theirs.state_dict()]
    assert repr(ours) == f"{repr(theirs)[:-1]}, cyops=float)"
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("batch_first", [False, True])
def test_masked_steps_are_left_out_wherever_they_lie(batch_first):
    crf, emissions, tags, mask = example(batch_first=batch_first, mask=ANYWHERE)
    with torch.no_grad():
        emissions[~mask], tags[~mask] = torch.nan, -100
    got = both_passes(crf, emissions, tags, mask, "none")
    assert not got[1][0][~mask].any()
    assert_match(both_passes(crf, emissions, tags, mask, "none", call=partial(followed, crf)), got)

    kept = mask if batch_first else mask.t()
    rows = [(x if batch_first else x.transpose(0, 1))[kept].detach() for x in (emissions, tags)]
    start, end, transitions = (scores.detach() for scores in crf.parameters())
    shared = {"transitions": transitions, "start": start, "end": end}
    want = -cyops.crf_loss(rows[0], kept.sum(1), rows[1], **shared)
    assert got[0].tolist() == want.tolist()
    paths = cyops.unpack(cyops.crf_decode(rows[0], kept.sum(1), **shared)[0], kept.sum(1))
    want = [path.tolist() for path in paths]
    assert crf.decode(emissions, mask) == followed(crf.decode, emissions, mask) == want


def test_forbidden_tags_and_no_path_are_alike_off_the_kernels():
    crf, emissions, tags, mask = example()
    with torch.no_grad():
        crf.transitions[:, 4] = crf.start_transitions[3] = emissions[1, 3] = -torch.inf
        tags.clamp_(max=2)[1, 0] = 4
    got = both_passes(crf, emissions, tags, mask, "none")
    assert got[0].isinf().tolist() == [True, False, False, True]
    assert all(gradient.isfinite().all() for gradient in got[1])
    assert_match(both_passes(crf, emissions, tags, mask, "none", call=partial(followed, crf)), got)
    gradient = torch.autograd.grad(crf(emissions, tags, mask), emissions)[0]
    assert not gradient[:, [0, 3]].any() and gradient[:, 1].any()
    paths = crf.decode(emissions, mask)
    assert paths[3] == [-1] * 4 and followed(crf.decode, emissions, mask) == paths


def test_first_and_second_derivatives():
    crf, emissions, tags, mask = example(mask=ANYWHERE)

    def log_likelihood(emissions, *scores):
        named = dict(zip(crf.state_dict(), scores, strict=True))
        return torch.func.functional_call(crf, named, (emissions, tags, mask, "none"))

    inputs = (emissions, *crf.parameters())
    assert torch.autograd.gradcheck(log_likelihood, inputs)
    assert torch.autograd.gradgradcheck(log_likelihood, inputs, fast_mode=True)


class Model(torch.nn.Module):
    def __init__(self, crf):
        super().__init__()
        self.crf = crf

    def forward(self, emissions, tags, mask):
        return self.crf(emissions, tags, mask, reduction="token_mean")


@pytest.mark.parametrize("how", TRACERS)
def test_graphs_follow_the_tags_and_the_mask(how):
    crf, emissions, tags, mask = example()
    model = Model(crf)
    torch.compiler.reset()
    graph = TRACERS[how](model, (emissions.detach(), tags, mask))
    results = [call(emissions, 4 - tags, ANYWHERE) for call in (graph, model)]
    assert_match(*[[y, torch.autograd.grad(y, emissions)] for y in results])


def test_which_calls_reach_the_kernels():
    crf, emissions, tags, mask = example(torch.float32)
    with torch.profiler.profile() as profile, kernel_calls() as calls:
        both_passes(crf, emissions, tags, mask)
        torch.compile(crf, backend="aot_eager")(emissions, tags, mask)
        crf.decode(emissions, mask)
    names = {event.name for event in profile.events()}
    assert [name for name, _ in calls] == [
        "crf_loss",
        "crf_loss_and_grad",
        "crf_loss",
        "crf_decode",
    ]
    assert "cyops::CRF" in names
    assert not names & {"aten::logsumexp", "aten::max"}


def test_other_dtypes_and_devices():
    crf, emissions, tags, mask = example(torch.float32)
    want = crf(emissions, tags, mask, "none")
    assert torch.equal(crf(emissions, tags.int(), mask.bfloat16(), "NONE"), want)
    assert_match(crf(emissions.double(), tags, mask, "none").float(), want)
    close = partial(torch.testing.assert_close, atol=0.1, rtol=0, check_dtype=False)
    with torch.autocast("cpu"):
        close(crf(emissions.bfloat16(), tags, mask, "none"), want)
    close(crf.half()(emissions.half(), tags, mask, "none"), want)
    assert crf.to("meta")(emissions.to("meta"), tags, mask, "none").is_meta


def test_no_steps_or_no_sequences():
    crf = CRF(3)
    for shape in [(0, 2), (4, 0)]:
        emissions, tags = torch.zeros(*shape, 3, requires_grad=True), torch.zeros(shape).long()
        result, gradients = both_passes(crf, emissions, tags, None, "none")
        assert result.tolist() == [0] * shape[1] and not any(part.any() for part in gradients)
        assert crf.decode(emissions) == [[]] * shape[1]


def test_it_pickles_by_its_public_name():
    crf, *inputs = example()
    assert not re.search(rb"cyops\.torch\._[a-z]", pickle.dumps(crf))  # a file of ours
    assert pickle.loads(pickle.dumps(crf))(*inputs) == crf(*inputs)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"emissions": torch.zeros(6, 5)}, ValueError, r"shape \(steps, batch, 5\), got \(6, 5\)"),
        ({"emissions": torch.zeros(6, 4, 3)}, ValueError, "emissions must have shape"),
        ({"emissions": [[[0.0] * 5]]}, TypeError, "emissions must be a tensor.*, got list"),
        ({"tags": torch.zeros(4, 6)}, ValueError, "tags must have shape"),
        ({"tags": torch.full((6, 4), 5)}, ValueError, "tags must be from 0 to 4"),
        ({"tags": torch.full((6, 4), -100)}, ValueError, "got -100"),
        ({"mask": BEHIND.t()}, ValueError, "mask must have shape"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
    ],
)
def test_bad_input(change, error, message):
    crf, emissions, tags, mask = example()
    with pytest.raises(error, match=message):
        crf(**{"emissions": emissions, "tags": tags, "mask": mask} | change)
    with pytest.raises(ValueError, match="num_tags must be at least 1"):
        CRF(0)


def test_parameters_of_another_size():
    crf, *inputs = example()
    crf.end_transitions.data = torch.zeros(2, dtype=torch.float64)
    with pytest.raises(RuntimeError, match=r"end_transitions must have shape \(5,\), got \(2,\)"):
        crf(*inputs)


@pytest.mark.parametrize("way", [lambda crf: crf, lambda crf: partial(followed, crf)])
def test_nan_stays_in_its_own_sequence(way):
    crf, emissions, tags, mask = example()
    others = both_passes(crf, emissions[:, 1:], tags[:, 1:], mask[:, 1:], "none")
    emissions.detach()[1, 0, 2] = torch.nan
    result, (grad, *shared) = both_passes(crf, emissions, tags, mask, "none", call=way(crf))
    assert result[0].isnan() and grad[0, 0].isnan().all()
    assert_match([result[1:], grad[:, 1:], shared], others)


def test_a_fractional_tag_is_refused_off_the_kernels_too():
    crf, emissions, tags, mask = example()
    with pytest.raises(RuntimeError, match="out of bounds"):
        followed(crf, emissions, tags + 0.5, mask)


@pytest.mark.parametrize(
    ("helper", "method"),
    [("_viterbi_decode", "decode"), ("_compute_score", "forward"), ("_validate", "decode")],
)
def test_an_override_of_a_private_method_of_pytorch_crfs_is_never_skipped(helper, method):
    crf, emissions, tags, _ = example()
    with pytest.raises(NotImplementedError, match="For the best paths use decode"):
        getattr(crf, helper)(emissions)
    crf.__class__ = type("Constrained", (CRF,), {helper: lambda *_: None})
    with pytest.raises(TypeError, match=f"would not call your {helper}.*override {method}"):
        crf.decode(emissions) if method == "decode" else crf(emissions, tags)


@pytest.mark.parametrize("how", ["trace", "make_fx", "symbolic_trace"])
def test_a_graph_never_keeps_the_examples_tags(how):
    class Tagger(Model):
        def forward(self, emissions):
            return torch.as_tensor(self.crf.decode(emissions))

    crf, emissions, *_ = example()
    with pytest.raises(RuntimeError, match=r"CRF\.decode gives lists"):
        TRACERS[how](Tagger(crf), (emissions.detach(),))
