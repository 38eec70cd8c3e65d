"""The calls that `perf` has no case for. Each function gives ours, and then its plainest peer.

Both give one array or tensor, which must agree: the result or, with `gradient`, that of x. A call
that has no plain peer gives None for it.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import cyops
import cyops.torch
from perf.sweep.shapes import Paired

Call = Callable[[], Any]
Pair = tuple[Call, Call | None]
tensor = torch.from_numpy


def ragged(case: Paired, extra: int = 0) -> tuple[np.ndarray, list[int]]:
    return case.noise(0, sum(case.lengths), case.width + extra), [*case.lengths]


def padded(case: Paired, extra: int = 0) -> np.ndarray:
    """Return (batch, steps, width), with no padding."""
    return case.noise(0, len(case.lengths), max(case.lengths), case.width + extra)


def passes(case: Paired, forward: Callable[[Any], Any], x: np.ndarray, *weights: Any) -> Call:
    """Return a call of PyTorch's: `forward(x)`, and with `gradient` all its gradients too."""
    leaf = tensor(x).requires_grad_(case.gradient)
    if not case.gradient:
        return partial(forward, leaf)
    grad_y = tensor(case.noise(1, *forward(leaf).shape))
    return lambda: torch.autograd.grad(forward(leaf), [leaf, *weights], grad_y)[0]


def layer_passes(case: Paired, layer: Any, x: np.ndarray, **options: Any) -> Call:
    def result(returned: Any) -> np.ndarray:
        return returned[0] if isinstance(returned, tuple) else returned

    if not case.gradient:
        return lambda: result(layer(x, **options))
    grad_y = case.noise(1, *result(layer(x, **options)).shape)
    return lambda: layer.vjp(x, **options)[-1](grad_y).x


def module_of(case: Paired, kind: Any, *sizes: Any, **options: Any) -> Any:
    torch.manual_seed(0)
    return kind(*sizes, **options).to(getattr(torch, case.dtype))


def linear(case: Paired, dtype: str | None = None) -> Pair:
    module, (x, _) = module_of(case, torch.nn.Linear, case.width, case.size), ragged(case)
    layer = cyops.Linear.from_torch(module.state_dict())
    ours = layer_passes(case, layer.quantize(dtype) if dtype else layer, x)
    return ours, passes(case, module, x, *module.parameters())


int8_linear = partial(linear, dtype="int8")


def convolutions(case: Paired) -> tuple[Any, Any]:
    options = {"stride": case.stride, "padding": case.taps // 2}
    module = module_of(case, torch.nn.Conv1d, case.width, case.size, case.taps, **options)
    return cyops.Conv1d.from_torch(module.state_dict(), **options), module


def conv1d(case: Paired) -> Pair:
    (layer, module), x = convolutions(case), padded(case)
    peer = passes(case, lambda x: module(x.mT).mT, x, *module.parameters())
    return layer_passes(case, layer, x, batch_first=True), peer


def streamed(stream: Any, x: np.ndarray) -> Call:
    return lambda: np.concatenate([stream.push(x), stream.flush()])


def conv1d_stream(case: Paired) -> Pair:
    (layer, module), (x, _) = convolutions(case), ragged(case)
    return streamed(layer.stream(), x), passes(case, lambda x: module(x.mT).mT, x)


def depthwise(weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    signal = functional.pad(x.mT, (0, len(weight) - 1))
    return functional.conv1d(signal, weight.T[:, None], groups=weight.shape[1]).mT


def row_conv_stream(case: Paired) -> Pair:
    weight, (x, _) = case.noise(2, case.taps, case.width), ragged(case)
    peer = passes(case, partial(depthwise, tensor(weight)), x)
    return streamed(cyops.RowConvStream(weight), x), peer


def tensor_row_conv(case: Paired) -> Pair:
    weight = tensor(case.noise(2, case.taps, case.width)).requires_grad_(case.gradient)
    ours = partial(cyops.torch.row_conv, lod=None, weight=weight, batch_first=True)
    x = padded(case)
    return passes(case, ours, x, weight), passes(case, partial(depthwise, weight), x, weight)


def ctc_batch(case: Paired) -> tuple[np.ndarray, list[int], np.ndarray, list[int]]:
    """Return ragged logits, their lengths, and labels that fit them with their lengths."""
    x, (batch, steps) = padded(case, 1), (len(case.lengths), max(case.lengths))
    count = min(case.size, (steps + 1) // 2)
    labels = np.random.default_rng(1).integers(1, case.width + 1, batch * count)
    return x.reshape(batch * steps, -1), [steps] * batch, labels, [count] * batch


def stock_ctc(logits: torch.Tensor, lod: list[int], labels: Any, counts: list[int]) -> Any:
    log_probs = logits.view(len(lod), lod[0], -1).log_softmax(2).transpose(0, 1)
    return functional.ctc_loss(log_probs, tensor(labels), lod, counts, reduction="none")


def tensor_ctc_loss(case: Paired) -> Pair:
    logits, *batch = ctc_batch(case)
    ours = passes(case, lambda x: cyops.torch.ctc_loss(x, *batch), logits)
    return ours, passes(case, lambda x: stock_ctc(x, *batch), logits)


def ctc_loss(case: Paired) -> Pair:
    return partial(cyops.ctc_loss, *ctc_batch(case)), tensor_ctc_loss(case)[1]


def ctc_align(case: Paired) -> Pair:
    batch = ctc_batch(case)
    return lambda: cyops.ctc_align(*batch).log_prob, None


def ctc_greedy_decode(case: Paired) -> Pair:
    logits, lod = ragged(case, 1)
    starts = np.cumsum([0, *lod[:-1]])

    def by_argmax() -> np.ndarray:
        best = logits.argmax(1)
        is_new = np.diff(best, prepend=0) != 0
        is_new[starts] = True
        return best[is_new & (best != 0)]

    return lambda: cyops.ctc_greedy_decode(logits, lod)[0], by_argmax


def beam_search(case: Paired) -> Pair:
    logits, lod = ragged(case, 1)
    tokens = ["", *(chr(0x4E00 + n) for n in range(case.width))]
    decoder, logits = cyops.CTCDecoder(tokens, word_delimiter=None, beam=10), 20 * logits
    return lambda: np.array([best.score for (best,) in decoder(logits, lod)]), None


def crf_inputs(case: Paired) -> tuple[Any, np.ndarray, np.ndarray, dict[str, Any]]:
    """Return pytorch-crf's module, emissions and tags, and our calls' other arguments."""
    import torchcrf

    module, emissions = module_of(case, torchcrf.CRF, case.width + 1, True), padded(case, 1)
    tags = np.random.default_rng(1).integers(case.width + 1, size=emissions.shape[:2])
    start, end, transitions = (scores.detach().numpy() for scores in module.parameters())
    others = {"transitions": transitions, "start": start, "end": end, "batch_first": True}
    return module, emissions, tags, others


def crf_loss(case: Paired) -> Pair:
    module, emissions, tags, others = crf_inputs(case)
    leaf, truth = tensor(emissions).requires_grad_(case.gradient), tensor(tags)
    mask = torch.ones_like(truth, dtype=torch.bool)
    if not case.gradient:
        ours = partial(cyops.crf_loss, emissions, None, tags, **others)
        return ours, lambda: -module(leaf, truth, mask, reduction="none")
    return (
        lambda: cyops.crf_loss_and_grad(emissions, None, tags, **others)[1].emissions,
        lambda: torch.autograd.grad(
            -module(leaf, truth, mask), [leaf, *module.parameters()], allow_unused=True
        )[0],
    )


def crf_marginals(case: Paired) -> Pair:
    _, emissions, _, others = crf_inputs(case)
    return lambda: cyops.crf_marginals(emissions, None, **others)[0], None


def crf_decode(case: Paired) -> Pair:
    from hmmlearn._hmmc import viterbi

    _, emissions, _, others = crf_inputs(case)
    start, transitions = (np.exp(others[name], dtype=float) for name in ("start", "transitions"))
    wide = emissions.astype(float)
    wide[:, -1] += others["end"]
    return (
        lambda: cyops.crf_decode(emissions, None, **others)[1],
        lambda: np.array([viterbi(start, transitions, sequence)[0] for sequence in wide]),
    )


def tensor_linear_scan(case: Paired) -> Pair:
    b = padded(case)
    a = tensor(case.noise(2, *b.shape)).requires_grad_(case.gradient)

    def loop(b: torch.Tensor) -> torch.Tensor:
        states = [torch.zeros_like(b[:, 0])]
        for decay, drive in zip(a.unbind(1), b.unbind(1), strict=True):
            states.append(torch.addcmul(drive, decay, states[-1]))
        return torch.stack(states[1:], 1)

    ours = passes(case, lambda b: cyops.torch.linear_scan(a, b, batch_first=True)[0], b, a)
    return ours, passes(case, loop, b, a)


def mamba(case: Paired) -> Pair:
    from mambapy.mamba import MambaBlock, MambaConfig

    ours, x = module_of(case, cyops.torch.Mamba, case.width, case.size), padded(case)
    peer = module_of(case, MambaBlock, MambaConfig(case.width, 1, d_state=case.size))
    peer.load_state_dict(ours.state_dict())
    return passes(case, ours, x, *ours.parameters()), passes(case, peer, x, *peer.parameters())


def int8_frozen(case: Paired) -> Pair:
    module = module_of(case, torch.nn.LSTM, case.width, case.size, batch_first=True)
    frozen, x = cyops.torch.quantize(deepcopy(module), "int8"), tensor(padded(case))
    return lambda: frozen(x)[0], lambda: module(x)[0]


def keras_layer(case: Paired) -> Pair:
    import keras

    import cyops.keras

    def call(change: Callable[[Any], Any]) -> Call:
        keras.utils.set_random_seed(0)
        layer, x = (
            keras.layers.GRU(case.size, return_sequences=True, dtype=case.dtype),
            padded(case),
        )
        with torch.inference_mode(False):
            layer.build(x.shape)
        return passes(case, change(layer), x, *[weight.value for weight in layer.trainable_weights])

    return call(cyops.keras.convert), call(lambda layer: layer)


def pack(case: Paired) -> Pair:
    parts = [part.copy() for part in cyops.unpack(*ragged(case))]
    return (
        lambda: cyops.pack(parts)[0],
        lambda: (np.concatenate(parts), np.array([len(part) for part in parts]))[0],
    )


def sliced(x: np.ndarray, lengths: list[int]) -> list[np.ndarray]:
    return [x[start:stop] for start, stop in pairwise(np.cumsum([0, *lengths]).tolist())]


def unpack(case: Paired) -> Pair:
    x, lod = ragged(case)
    return lambda: cyops.unpack(x, lod)[-1], lambda: sliced(x, lod)[-1]


def pad(case: Paired) -> Pair:
    x, lod = ragged(case)

    def by_slices() -> np.ndarray:
        result = np.zeros((max(lod), len(lod), case.width), x.dtype)
        for n, part in enumerate(sliced(x, lod)):
            result[: len(part), n] = part
        return result

    return partial(cyops.pad, x, lod), by_slices


def unpad(case: Paired) -> Pair:
    x, lod = padded(case), [*case.lengths]
    ours = partial(cyops.unpad, x, lod, batch_first=True)
    return ours, lambda: np.concatenate([rows[:n] for rows, n in zip(x, lod, strict=True)])


def to_bfloat16(case: Paired) -> Pair:
    x, _ = ragged(case)
    return partial(cyops.to_bfloat16, x), lambda: tensor(x).bfloat16().view(torch.uint16)


def from_bfloat16(case: Paired) -> Pair:
    bits = cyops.to_bfloat16(ragged(case)[0])
    return partial(cyops.from_bfloat16, bits), tensor(bits).view(torch.bfloat16).float
