"""A traced scan as a node of autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._cells import run
from ..._cells.program import LEAVES, Program, ancestors
from ..._checks import Array
from ..._lod import Layout
from ..._process.report import record
from .._bridge.operator import Call, EagerOperator
from .._bridge.tensors import DTYPE_NAMES, view
from .loop import run_loop


class NoIndices(NamedTuple):
    """A scan has no tensors of indices, as its lengths are checked and copied into `Options`."""


class Options(NamedTuple):
    program: Program
    numbers: list[float]
    layout: Layout
    steps: int
    reverse: bool
    batch_first: bool
    needed: frozenset[int]
    label: str


def _job(call: Call) -> run.Job:
    program, numbers, layout, *how, _, _ = call.options
    return run.Job(program, [*map(view, call.inputs)], numbers, layout, *how)


def _mask(compare: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: compare(a, b).to(a.dtype)


# The others are PyTorch's functions of the same names.
_STANDARD: dict[str, Callable[..., Tensor]] = {
    "multiply_add": lambda a, b, c: a * b + c,
    "floor": lambda a, b: torch.where(a < b, b, a),
    "ceiling": lambda a, b: torch.where(a > b, b, a),
    "above": lambda a, b: torch.where(a <= b, b.detach(), a),
    "below": lambda a, b: torch.where(a >= b, b.detach(), a),
    "less": _mask(torch.lt),
    "at_most": _mask(torch.le),
    "equal": _mask(torch.eq),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "power": torch.pow,
    "softplus": lambda a: functional.softplus(a, threshold=40),
    "normal_cdf": torch.special.ndtr,
    "sum": lambda a: a.sum(1, keepdim=True),
    "largest": lambda a: a.detach().amax(1, keepdim=True),
    "cat": lambda *parts: torch.cat(parts, 1),
}


def _standard_step(call: Call, given: dict[int, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The program in PyTorch's operators. `given` has this step's states and inputs, by array."""
    program, tensors, batch = call.options.program, call.inputs, len(call.options.layout.lengths)
    following = [node for _, node in program.carried]
    values: dict[int, Tensor] = {}
    for number in ancestors(program.nodes, [*following, *program.outputs]):
        operation, width, operands, detail = program.nodes[number]
        parts = [values[operand] for operand in operands]
        if operation in LEAVES:
            value = given.get(detail, tensors[detail])
        elif operation in ("number", "literal"):
            constant = call.options.numbers[detail] if operation == "number" else detail
            value = tensors[0].new_tensor(constant)
        elif operation in ("slice", "spread"):
            value = parts[0] if detail is None else parts[0][:, detail : detail + width]
        elif operation == "product":
            matrix = tensors[detail[0]]
            value = sum(parts[1:], parts[0] @ (matrix if detail[1] else matrix.t()))
        else:
            value = (_STANDARD.get(operation) or getattr(torch, operation))(*parts)
        values[number] = value.expand(batch, width)
    return [values[node] for node in following], [values[node] for node in program.outputs]


class _Scan(EagerOperator):
    """Runs a program on the kernels.

    Its inputs are the program's arrays: the states, the inputs with their steps first, and the
    constants. Its results are the final states, and the outputs with their steps first.
    """

    def forward(self, call: Call, training: bool) -> list[Array]:
        results, tape = run.forward(_job(call), call.options.needed)
        return [*results, tape] if training else results

    def backward(
        self, call: Call, tape: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Any]:
        arrays = [None if part is None else view(part) for part in upstream]
        gradients = run.backward(_job(call), call.options.needed, view(tape).ravel(), arrays)
        return [*map(gradients.get, range(len(needed)))]

    def standard(self, call: Call) -> Sequence[Tensor]:
        options, count = call.options, len(call.options.program.carried)
        xs = [x for x in call.inputs if x.ndim == 3]
        lengths = torch.tensor(options.layout.lengths) if options.layout.has_padding else None

        def step(state: list[Tensor], x: list[Tensor]) -> Any:
            return _standard_step(call, dict(enumerate([*state, *x])))

        state, ys = run_loop(step, [*call.inputs[:count]], xs, lengths, options.reverse, False)
        return [*state, *ys]

    def report(self, call: Call, start: float, calls: int) -> None:
        record(call.options.label, True, DTYPE_NAMES[call.inputs[0].dtype], start, calls)


SCAN = _Scan("scan", NoIndices)
