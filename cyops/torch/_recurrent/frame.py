"""A short way for inference on a frame or a few rows, which may take less time than the checks.

It keeps no tensor's memory or address. Anything unusual or wrong is left to the general way.
"""

from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ..._arrays import empty
from ..._kernels import kernels_for
from ..._process.report import open_reports, record
from ..._recurrent.stack import Stack
from ..._threads import get_num_threads
from .._bridge.operator import is_plain_inference
from .._bridge.tensors import adopt_thread_limit, borrow, borrow_cells
from .batch import full_batches, h_and_c


def run_frame(
    options: tuple[Any, ...], x: Any, given: Any, weights: list[Any], stack: Stack | None = None
) -> list[Tensor] | None:
    """Returns y and the parts of the final state, or None if the call needs the general way.

    `given` has the parts of the initial state. A frozen module passes its stack in place of
    weights, and reports the call itself.
    """
    if not is_plain_inference([x, *given, *weights]):
        return None
    start = perf_counter()
    try:
        x = borrow(x)
        batch = full_batches[x.shape, options]
        model = batch.model
        if not batch.is_brief or len(model.formulas) > 1 or 1 + len(given) != model.first_weight:
            return None
        state = batch.state(given, x.dtype)
        if stack is None:
            kernels = kernels_for(x.dtype, model.spec.hidden_size)
            cells = borrow_cells(weights, model.shapes, x.dtype)
            layers = kernels.pack_layers(model.formulas, cells, True, False, 1)
        elif x.dtype is stack.dtype:
            kernels, layers = stack.kernels, stack.layers
        else:
            return None
    except Exception:
        return None
    y, (h, c) = empty(batch.y_shape, x.dtype), h_and_c(state)
    adopt_thread_limit()
    kernels.run_forward(
        layers, kernels.Schedule(batch.layout), x=x, outputs=[y] * len(layers), h=h, c=c,
        trace=None, tape=None, threads=get_num_threads(),
    )  # fmt: skip
    if open_reports and stack is None:
        record(model.label, True, f"float{8 * y.itemsize}", start)
    return [*map(torch.from_numpy, (y, *state))]


def run_module_frame(
    options: tuple[Any, ...], x: Any, hx: Any, weights: list[Any], stack: Stack | None = None
) -> Any:
    """`run_frame` with the state and the results in the form that a module has them."""
    given = () if hx is None else hx if type(hx) is tuple and len(hx) == 2 else (hx,)
    results = run_frame(options, x, given, weights, stack)
    return results and (results[0], results[1] if len(results) == 2 else (results[1], results[2]))
