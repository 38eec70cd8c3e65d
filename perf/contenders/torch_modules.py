"""torch.nn's modules in the groups where cyops.torch's replace them, called in the same way."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from perf.cases import CRF, CTC, Arrays, Recurrent
from perf.contenders import Entry, pytorch

VERSION = pytorch.VERSION
tensor = torch.from_numpy


def entries(case: Recurrent | CTC, threads: int) -> Iterator[Entry]:
    entry = drop_in_entry("PyTorch", torch.nn, case, threads)
    if isinstance(case, CTC) or case.cell != "LSTM":
        yield entry
        return
    # oneDNN, the default for an LSTM, reorders the weights in every call.
    for name, enabled in [("PyTorch", True), ("PyTorch without oneDNN", False)]:

        def call(enabled: bool = enabled) -> Any:
            torch._C._set_mkldnn_enabled(enabled)
            return entry.call()

        yield replace(entry, name=name, call=call)


def drop_in_entry(name: str, library: Any, case: Recurrent | CTC, threads: int) -> Entry:
    torch.set_num_threads(threads)
    pytorch.mode.close()
    if isinstance(case, CTC):
        return ctc(name, library.CTCLoss(reduction="sum"), case)
    pytorch.mode.enter_context(torch.inference_mode())
    return frame(name, getattr(library, case.cell)(case.inputs, case.hidden), case)


def frame(name: str, module: torch.nn.RNNBase, case: Recurrent) -> Entry:
    pytorch.loaded(module, case.weights())
    slots = np.argsort(np.argsort(case.lengths)[::-1])  # the reference sorts x, but not the state
    x, (h, c) = tensor(case.x())[None], tensor(case.state().take(slots, axis=2))
    state = (h, c) if case.cell == "LSTM" else h
    return Entry(name, lambda: module(x, state), lambda result: {"y": result[0][0].numpy()})


def ctc(name: str, module: torch.nn.CTCLoss, case: CTC) -> Entry:
    """The loss on log-probabilities. PyTorch gives them the gradient of the logits."""
    log_probs = tensor(case.logits().swapaxes(0, 1).copy()).log_softmax(2).requires_grad_()
    steps, sizes = (torch.full([case.batch], length) for length in (case.steps, case.label_length))
    arguments = log_probs, tensor(case.labels()), steps, sizes

    def read(gradients: tuple[torch.Tensor, ...]) -> Arrays:
        return {"logits": gradients[0].numpy().swapaxes(0, 1)}

    return Entry(name, lambda: torch.autograd.grad(module(*arguments), log_probs), read)


def crf_entry(name: str, kind: Any, case: CRF) -> Entry:
    """Time first, as pytorch-crf works, and with a mask, as users pass one."""
    pytorch.mode.close()
    module = pytorch.loaded(kind(case.tags), case.scores())
    emissions, truth = (tensor(x.swapaxes(0, 1).copy()) for x in (case.emissions(), case.truth()))
    mask = torch.ones_like(truth, dtype=torch.bool)
    if not case.gradient:
        pytorch.mode.enter_context(torch.inference_mode())
        return Entry(
            name,
            lambda: module.decode(emissions, mask),
            lambda paths: {"y": case.path_scores(np.array(paths))},
        )
    inputs = [emissions.requires_grad_(), *module.parameters()]
    return Entry(
        name,
        lambda: torch.autograd.grad(module(emissions, truth, mask), inputs),
        lambda g: {"emissions": g[0].numpy().swapaxes(0, 1), "transitions": g[3].numpy()},
    )
