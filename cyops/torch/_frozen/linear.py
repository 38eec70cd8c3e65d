"""A frozen `nn.Linear`."""

from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from .._bridge.private import outside_graphs
from .._bridge.tensors import adopt_thread_limit, view
from .._bridge.tracing import are_readable, is_compiling
from .._recurrent.arguments import checked_input
from .packed import (
    NOT_PLAIN,
    Frozen,
    check_on_cpu,
    current,
    refusal,
    refuse_graph,
    run_without_gradients,
)

# A smaller one is done before the call has reached the kernels, or fills too little of a tile.
_LEAST_SIDE, _LEAST_WEIGHTS = 64, 256 * 256


def gains_by_freezing(module: Any) -> bool:
    sides = module.in_features, module.out_features
    return min(sides) >= _LEAST_SIDE and sides[0] * sides[1] >= _LEAST_WEIGHTS


@outside_graphs
def _forward(module: "FrozenLinear", x: Any) -> Tensor:
    if not are_readable([x]) or (isinstance(x, Tensor) and x.is_nested):
        raise refusal(NOT_PLAIN)
    check_on_cpu(x)
    packed, want_gradients = current(module)
    x, dtype = checked_input(x, packed.dtype), packed.dtype
    if dtype is torch.float32 and torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")

    def run() -> list[Tensor]:
        adopt_thread_limit()
        start, y = perf_counter(), torch.from_numpy(packed.layer(view(x)))
        packed.report(f"Linear({packed.spec.inputs}, {packed.spec.outputs})", start)
        return [y if dtype is torch.float32 else y.to(dtype)]

    return run_without_gradients(run, [x], packed, want_gradients)[0]


class FrozenLinear(Frozen, torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return refuse_graph() if is_compiling() else _forward(self, input)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, cyops={self._cyops_precision()}"
