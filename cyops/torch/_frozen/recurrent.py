"""A frozen LSTM, GRU or RNN."""

from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..._checks import warn
from .._bridge.operator import Call
from .._bridge.tensors import adopt_thread_limit, copies
from .._bridge.tracing import are_readable, by_compiler
from .._recurrent.arguments import checked_data, dropout_of, indices_of, module_results, options_of
from .._recurrent.batch import Indices, Options, h_and_c, model_of, x_and_batch
from .._recurrent.frame import run_module_frame
from .._recurrent.modules import OnKernels, needs_own_forward
from .packed import (
    NOT_PLAIN,
    Frozen,
    Packed,
    check_on_cpu,
    current,
    refusal,
    refuse_graph,
    run_without_gradients,
)


def _run(packed: Packed, call: Call) -> Sequence[Tensor]:
    """Runs the packed layer. The call's inputs are only x and the state, with no weights."""
    inputs = [part.float() for part in call.inputs]
    x, batch = x_and_batch(call._replace(inputs=inputs))
    state = batch.state(inputs[1:], x.dtype)
    adopt_thread_limit()
    y = packed.layer._stack.forward(x, batch.layout, *h_and_c(state))
    return [torch.from_numpy(array).to(packed.dtype) for array in (y, *state)]


def _run_generally(
    packed: Packed, want_gradients: bool, options: Options, sequences: Any, hx: Any, lengths: Any
) -> Any:
    check_on_cpu(sequences.data if isinstance(sequences, PackedSequence) else sequences)
    data = checked_data(options.mode, sequences, hx, packed.dtype)
    if any([part.dtype != packed.dtype for part in data]):
        got = ", ".join(str(part.dtype) for part in data[1:])
        raise RuntimeError(f"hx must have the input's dtype, {packed.dtype}, got {got}")
    indices = Indices._make(map(copies, indices_of(sequences, lengths)))
    run = partial(_run, packed, Call(data, indices, options))
    return module_results(sequences, run_without_gradients(run, data, packed, want_gradients))


def _forward_eagerly(module: "FrozenRecurrence", sequences: Any, hx: Any, lengths: Any) -> Any:
    if needs_own_forward(module):
        warn("a frozen module that overrides a helper of forward runs in floats, on PyTorch's code")
        return OnKernels.forward(module, sequences, hx, lengths=lengths)
    if not are_readable((sequences, hx, lengths)):
        raise refusal(NOT_PLAIN)
    if dropout_of(module):
        raise refusal("has no dropout, so it needs eval()")
    (packed, want_gradients), options = current(module), Options(*options_of(module, hx))
    model, start = model_of(options), perf_counter()
    if model.spec != packed.spec:  # on which the kernels rely
        raise refusal("cannot change its sizes")
    is_plain = lengths is None and not want_gradients and packed.dtype is torch.float32
    results = is_plain and run_module_frame(options, sequences, hx, [], packed.layer._stack)
    results = results or _run_generally(packed, want_gradients, options, sequences, hx, lengths)
    packed.report(model.label, start)
    return results


class FrozenRecurrence(Frozen, OnKernels):
    forward = by_compiler(refuse_graph, _forward_eagerly)
