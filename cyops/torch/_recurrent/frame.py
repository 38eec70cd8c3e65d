"""A short way for inference on a frame or a few rows, which may take less time than the checks.

It keeps no tensor's memory or address. Anything unusual or wrong is left to the general way.
"""

from typing import Any

import torch

from ..._arrays import empty
from ..._kernels import kernels_for
from ..._recurrent.stack import Stack
from ..._threads import get_num_threads
from .._bridge.operator import is_plain_inference
from .._bridge.tensors import adopt_thread_limit, borrow, borrow_cells
from .batch import full_batches, h_and_c


def run_frame(
    options: tuple[Any, ...], x: Any, hx: Any, weights: list[Any], stack: Stack | None = None
) -> Any:
    """The module's results, or None. A frozen module gives its stack in place of weights."""
    given = () if hx is None else hx if type(hx) is tuple and len(hx) == 2 else (hx,)
    if not is_plain_inference([x, *given, *weights]):
        return None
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
    final = tuple(map(torch.from_numpy, state))
    return torch.from_numpy(y), final[0] if c is None else final
