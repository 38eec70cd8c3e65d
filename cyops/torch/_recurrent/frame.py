"""A short way for inference on one frame, whose kernels may take less time than the general way.

It keeps no tensor's memory or address. Anything unusual or wrong is left to the general way.
"""

from typing import Any

import torch

from ..._arrays import empty
from ..._kernels import KERNELS
from ..._threads import get_num_threads
from .._bridge.operator import is_training
from .._bridge.private import is_followed
from .._bridge.tensors import borrow, borrow_cells
from .._bridge.tracing import PLAIN_TENSORS
from .operator import h_and_c, unpacked_batch


def run_frame(options: tuple[Any, ...], x: Any, hx: Any, weights: list[Any]) -> Any:
    """The module's results, or None."""
    given = () if hx is None else hx if type(hx) is tuple and len(hx) == 2 else (hx,)
    inputs = [x, *given, *weights]
    if {*map(type, inputs)}.difference(PLAIN_TENSORS) or is_training(inputs) or is_followed():
        return None
    try:
        x = borrow(x)
        batch, kernels = unpacked_batch(options, x.shape), KERNELS[x.dtype]
        model = batch.model
        if not batch.is_frame or len(model.formulas) > 1 or 1 + len(given) != model.first_weight:
            return None
        state, cells = batch.state(given, x.dtype), borrow_cells(weights, model.shapes, x.dtype)
    except Exception:
        return None
    layers = kernels.pack_layers(model.formulas, cells, True, 1)
    y, (h, c) = empty(batch.y_shape, x.dtype), h_and_c(state)
    kernels.run_forward(
        layers, kernels.Schedule(batch.layout), x=x, outputs=[y] * len(layers), h=h, c=c,
        trace=None, tape=None, threads=get_num_threads(),
    )  # fmt: skip
    final = tuple(map(torch.from_numpy, state))
    return torch.from_numpy(y), final[0] if c is None else final
