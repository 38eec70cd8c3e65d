"""The tensors that a step is traced on, and how its other operands become values of a program."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, NoReturn
from weakref import ref

import torch
from torch import Tensor

from ..._cells.program import Builder, Value
from .._bridge.private import hollow_tensor, no_torch_function
from .._bridge.tensors import DTYPES, is_dense
from .._bridge.tracing import has_stand_in

# These are read as reals. An operation takes them only where PyTorch would convert them too.
WHOLE_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
READABLE_DTYPES = frozenset([*DTYPES, *WHOLE_DTYPES])


class Unsupported(Exception):
    """The kernels cannot run this step. Its message, if any, follows the operation's name."""


class StandIn(Tensor):
    """A tensor that has a dtype and a shape, (batch,) or (batch, features), but no data."""

    value: Value
    axes: int  # as `ndim`, which is slower to read
    is_alone: bool  # no other tensor would share its memory, so it may be changed in place

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        """Refuses code that the trace cannot follow, such as TorchScript."""
        raise RuntimeError(
            f"{function} was given a stand-in that cyops.torch.scan made for tracing. A step must "
            f"not keep its tensors: return them in its state or its y"
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"StandIn(shape={tuple(self.shape)}, dtype={self.dtype})"


class Operands:
    """A program under construction, and the tensors and numbers that it reads."""

    def __init__(self, batch: int, dtype: torch.dtype) -> None:
        self.batch, self.dtype, self.builder = batch, dtype, Builder()
        self.tensors: list[Tensor] = []
        self.shapes: list[tuple[int, ...]] = []  # of each as the program reads it
        self.numbers: list[float] = []
        self.made: list[ref[StandIn]] = []
        self._known: dict[tuple[int, str], int] = {}

    def stand_in(self, value: Value, axes: int, dtype: Any, is_alone: bool = True) -> StandIn:
        shape = (self.batch, value.width) if axes == 2 else (self.batch,)
        result = hollow_tensor(StandIn, shape, dtype=dtype, device="cpu")
        result.value, result.axes, result.is_alone = value, axes, is_alone
        self.made.append(ref(result))
        return result

    def view(self, source: StandIn, value: Value, axes: int) -> StandIn:
        source.is_alone = False
        return self.stand_in(value, axes, source.dtype, False)

    def add_tensor(self, tensor: Tensor, shape: tuple[int, ...]) -> int:
        self.tensors.append(tensor)
        self.shapes.append(shape)
        return len(self.tensors) - 1

    def _constant(self, tensor: Tensor, kind: str, shape: tuple[int, ...]) -> int:
        key = id(tensor), kind
        if key not in self._known:
            if has_stand_in([tensor]) or not is_dense(tensor, READABLE_DTYPES) or 0 in shape:
                raise Unsupported("of a tensor subclass, half precision or another device")
            if not tensor.data_ptr():
                raise Unsupported("of a tensor without memory")
            self._known[key] = self.add_tensor(tensor, shape)
        return self._known[key]

    def matrix(self, weight: Any) -> int:
        if type(weight) is StandIn or weight.ndim != 2 or weight.dtype != self.dtype:
            raise Unsupported("by anything but one matrix for all steps, of the state's dtype")
        return self._constant(weight, "matrix", tuple(weight.shape))

    def number(self, number: Any) -> Value:
        if not isinstance(number, (float, int, Real)):
            raise Unsupported(f"of a {type(number).__name__}")
        self.numbers.append(float(number))
        return self.builder.add("number", 1, (), len(self.numbers) - 1)

    def value(self, item: Any, axes: int) -> Value:
        """Turns a stand-in, a tensor or a number into a value of the program.

        The item must broadcast against stand-ins that have this many `axes`.
        """
        if type(item) is StandIn:
            if item.value.builder is not self.builder:
                raise Unsupported("of a tensor that an earlier call of the step has kept")
            if item.axes != axes:
                raise Unsupported("of (batch,) with (batch, features), which mixes sequences")
            return item.value
        if not isinstance(item, Tensor):
            return self.number(item)
        if item.ndim > axes:
            raise Unsupported(f"of a tensor of shape {tuple(item.shape)}")
        rows, width = (*[1] * (axes - item.ndim), *item.shape, 1)[:2]
        if rows not in (1, self.batch):
            raise Unsupported(f"of a tensor of shape {tuple(item.shape)}")
        kind, shape = ("shared", (width,)) if rows == 1 else ("row", (rows, width))
        return self.builder.add(kind, width, (), self._constant(item, kind, shape))

    def values(self, items: Sequence[Any]) -> tuple[list[Value], int]:
        """The values of an elementwise operation's operands, and its result's number of axes."""
        for item in items:
            if type(item) is StandIn:
                return [self.value(other, item.axes) for other in items], item.axes
        raise Unsupported

    def real_dtype(self, items: Any, makes_reals: bool = False) -> torch.dtype:
        """The dtype that PyTorch would compute in, which must be one that the program can hold."""
        dtypes = {item.dtype for item in items if isinstance(item, Tensor) and item.ndim}
        if len(dtypes) == 1 and self.dtype in dtypes:
            return self.dtype
        reals = dtypes.intersection(DTYPES) or {
            item.dtype for item in items if isinstance(item, Tensor) and item.dtype in DTYPES
        }
        if not reals and (makes_reals or any([isinstance(item, float) for item in items])):
            reals = {torch.get_default_dtype()}
        if not reals or not reals <= {torch.float32, self.dtype}:
            raise Unsupported("in float64 beside float32" if reals else "of whole numbers")
        return self.dtype if self.dtype in reals else torch.float32
