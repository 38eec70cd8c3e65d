"""PyTorch in eager mode, on input that is already padded, packed or transposed."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial, singledispatch
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from perf.cases import CTC, Arrays, Case, Conv1d, Linear, LogSoftmax, Recurrent, Reshape, RowConv
from perf.contenders import TOLERANCES, Entry

VERSION = f"PyTorch {torch.__version__}"
# Without it, an LSTM under autocast raises an error in oneDNN, and PyTorch's own products are slow.
ONEDNN_HAS_BFLOAT16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
tensor = torch.from_numpy
mode = ExitStack()  # keeps inference mode on for a whole case, so no call pays for entering it


def choose_mode(case: Case) -> None:
    mode.close()
    if not case.gradient:
        mode.enter_context(torch.inference_mode())


def entries(case: Case, threads: int) -> Iterator[Entry]:
    torch.set_num_threads(threads)
    choose_mode(case)
    yield from variants(case)


def loaded(module: Any, weights: Arrays) -> Any:
    """Return the module with these weights, in their dtype."""
    tensors = {name: tensor(weight) for name, weight in weights.items()}
    module.to(next(iter(tensors.values())).dtype).load_state_dict(tensors)
    return module


@singledispatch
def variants(case: Case) -> Iterator[Entry]:
    raise NotImplementedError(case)


@variants.register
def recurrent(case: Recurrent) -> Iterator[Entry]:
    if case.call == "step":
        cell = torch.nn.LSTMCell(case.inputs, case.hidden)
        loaded(cell, {name.removesuffix("_l0"): w for name, w in case.weights().items()})
        x, state = tensor(case.x()), tuple(tensor(case.state()[:, 0]))
        yield Entry("PyTorch cell", lambda: cell(x, state), lambda result: {"y": result[0].numpy()})
    elif not case.reset_before:
        yield module_entry("PyTorch padded", getattr(torch.nn, case.cell), case, packed=False)
        yield module_entry("PyTorch packed", getattr(torch.nn, case.cell), case, packed=True)
    if case.precision == "autocast" and ONEDNN_HAS_BFLOAT16:
        for form in ("padded", "packed"):
            name, kind = f"PyTorch {form} autocast", getattr(torch.nn, case.cell)
            entry = module_entry(name, kind, case, packed=form == "packed", autocast=True)
            yield replace(entry, tolerance=TOLERANCES["bfloat16"])
    if case.quantised == "int8" and case.cell != "RNN":
        for form in ("padded", "packed"):
            name, kind = f"PyTorch {form} int8", getattr(torch.nn, case.cell)
            entry = module_entry(name, kind, case, packed=form == "packed", convert=quantised)
            yield replace(entry, tolerance=TOLERANCES["int8"])


def quantised(module: torch.nn.Module, settings: Any = None) -> torch.nn.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it is deprecated, but nothing else quantises these cells
        return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(module), settings)[0]


def module_entry(
    name: str,
    module_type: type,
    case: Recurrent,
    *,
    packed: bool,
    convert: Callable[[Any], Any] = lambda module: module,
    autocast: bool = False,
) -> Entry:
    module = module_type(case.inputs, case.hidden, case.layers, bidirectional=case.directions == 2)
    module = loaded(module, case.weights())
    module = convert(module)
    sequences = torch.arange(sum(case.lengths)).split(list(case.lengths))
    packing = pack_sequence(sorted(sequences, key=len, reverse=True))
    order = packing.data.numpy()
    positions = np.argsort(order) if packed else case.positions()
    x, grad_y = (tensor(a[order] if packed else case.pad(a)) for a in (case.x(), case.grad_y()))
    x.requires_grad_(case.gradient)
    batch = PackedSequence(x, packing.batch_sizes) if packed else x
    leaves = {"x": x, **dict(module.named_parameters())}

    def forward() -> torch.Tensor:
        with torch.autocast("cpu") if autocast else nullcontext():
            y = module(batch)[0]
        return y.data if packed else y

    def backward(y: torch.Tensor) -> dict[str, torch.Tensor]:
        grads = torch.autograd.grad(y, [*leaves.values()], grad_y, retain_graph=case.backward_only)
        return dict(zip(leaves, grads, strict=True))

    def run() -> dict[str, torch.Tensor]:
        y = forward()
        return {"y": y, **backward(y)} if case.gradient else {"y": y}

    spoiled = case.spoiled_by_padding and not packed

    def read(results: dict[str, torch.Tensor]) -> Arrays:
        arrays = {key: result.detach().to(x.dtype).numpy() for key, result in results.items()}
        by_row: Arrays = {key: arrays[key][positions] for key in ("x", "y") if key in arrays}
        return by_row if spoiled else arrays | by_row

    rows = case.rows_despite_padding() if spoiled else slice(None)
    return Entry(name, partial(backward, forward()) if case.backward_only else run, read, rows)


@variants.register
def row_conv(case: RowConv) -> Iterator[Entry]:
    yield convolution("channels-last", case, torch.channels_last)
    yield convolution("channels-first", case, torch.contiguous_format)
    if case.gradient:  # oneDNN's weight gradient is slow on wide kernels, but not on tall ones
        yield convolution("tall channels-last", case, torch.channels_last, time_axis=2)
        yield convolution("tall channels-first", case, torch.contiguous_format, time_axis=2)


def convolution(
    variant: str, case: RowConv, layout: torch.memory_format, time_axis: int = 3
) -> Entry:
    images = [tensor(a).permute(0, 3, 1, 2) for a in (case.image(), case.grad_y()[None, None])]
    x, grad_y, kernel = (
        a.swapaxes(3, time_axis).clone(memory_format=layout)
        for a in (*images, tensor(case.kernel()))
    )
    geometry = ([1, 1], [0, 0], [1, 1], False, [0, 0], case.width)
    call: Any = partial(torch.convolution, x, kernel, None, *geometry)
    if case.gradient:
        backward = torch.ops.aten.convolution_backward.default
        call = partial(backward, grad_y, x, kernel, None, *geometry, [True, True, False])

    def rows(image: torch.Tensor) -> np.ndarray:
        return image.numpy().reshape(case.width, -1).T

    def read(result: Any) -> Arrays:
        if case.gradient:
            return {"x": rows(result[0])[: case.rows], "weight": rows(result[1])}
        return {"y": rows(result)}

    return Entry(f"PyTorch {variant}", call, read)


@variants.register
def log_softmax(case: LogSoftmax) -> Iterator[Entry]:
    x, axis = tensor(case.x()), case.axis
    if case.gradient:
        arguments = (tensor(case.grad_y()), x.log_softmax(axis), axis, x.dtype)
        call = partial(torch._log_softmax_backward_data, *arguments)
        yield Entry("PyTorch", call, lambda grad: {"x": grad.numpy()})
    else:
        yield Entry("PyTorch", lambda: x.log_softmax(axis), lambda y: {"y": y.numpy()})


@variants.register
def reshape(case: Reshape) -> Iterator[Entry]:
    x = tensor(case.x())
    yield Entry("PyTorch", lambda: x.view(case.target).clone(), lambda y: {"y": y.numpy()})


@variants.register
def ctc(case: CTC) -> Iterator[Entry]:
    logits = tensor(case.logits().swapaxes(0, 1).copy()).requires_grad_()
    labels, ones = tensor(case.labels()), logits.new_ones(case.batch)
    steps, sizes = (torch.full([case.batch], length) for length in (case.steps, case.label_length))

    def run() -> Arrays:
        log_probs = logits.log_softmax(-1)
        loss = torch.nn.functional.ctc_loss(log_probs, labels, steps, sizes, reduction="none")
        (grad,) = torch.autograd.grad(loss, logits, ones)
        return {"y": loss.detach().numpy(), "logits": grad.numpy().swapaxes(0, 1)}

    yield Entry("PyTorch", run, dict)


@variants.register
def linear(case: Linear) -> Iterator[Entry]:
    x, weight, bias = map(tensor, (case.x(), *case.weights().values()))
    for name, call in {
        "PyTorch": partial(torch.nn.functional.linear, x, weight, bias),
        "PyTorch transposed": partial(torch.addmm, bias, x, weight.T.contiguous()),
    }.items():
        yield Entry(name, call, lambda y: {"y": y.numpy()})


@variants.register
def conv1d(case: Conv1d) -> Iterator[Entry]:
    weight, bias = map(tensor, case.weights().values())
    images = tensor(case.padded()).mT[:, :, None], weight[:, :, None]

    def read(y: torch.Tensor) -> Arrays:
        return {"y": case.unpad(y[:, :, 0].mT.numpy())}

    for name, layout in [("first", torch.contiguous_format), ("last", torch.channels_last)]:
        x, kernel = (image.clone(memory_format=layout) for image in images)
        call = partial(torch.conv2d, x, kernel, bias, (1, case.stride), (0, case.taps // 2))
        yield Entry(f"PyTorch channels-{name}", call, read)
