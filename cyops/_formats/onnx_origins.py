"""Whether a value of an ONNX graph is zero, is not, or follows the numbers in the model's inputs.

An input's shape and type do not count: a learned state repeated for the batch is still fixed.
"""

import re
from enum import IntEnum

import numpy as np

from .._checks import Array
from .onnx_constants import Constants
from .onnx_graph import Carried, Input, Node, Output, Value, fold


class Origin(IntEnum):
    """Where a value's numbers come from. A function of several values has their highest origin."""

    ZERO = 0  # it is proved to be zero
    FIXED = 1  # no input's numbers reach it, and it is not proved zero
    DOUBTFUL = 2  # part of it, or its first value in a loop, may be fixed
    CARRIED = 3  # a loop carries it, starting from zero
    INPUT = 4


class NonZero(IntEnum):
    """How many of a value's numbers are shown not to be zero."""

    NONE = 0
    SOME = 1
    ALL = 2


_WORK_PER_SOURCE = 16

_SHAPE_ONLY = {
    "ConstantOfShape", "EyeLike", "OptionalHasElement", "RandomNormalLike", "RandomUniformLike",
    "SequenceLength", "Shape", "Size",
}  # fmt: skip
# These keep each number of their first input zero or not zero, and take numbers from no other.
_FAITHFUL = {
    "Abs", "Cast", "CastLike", "Expand", "Flatten", "Identity", "Neg", "Reshape", "Squeeze", "Tanh",
    "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip
# These keep zeros, and take numbers from their first input only.
_KEEPING = _FAITHFUL | {
    "CenterCropPad", "ConcatFromSequence", "Optional", "OptionalGetElement", "ReduceMean",
    "ReduceSum", "Relu", "ReverseSequence", "Split", "SplitToSequence", "Sqrt", "Trilu",
}  # fmt: skip
# These also keep zeros. Their second input picks numbers from their first.
_PICKING = {"Compress", "Gather", "GatherElements", "GatherND", "SequenceAt", "Slice"}
# Each of their numbers comes from one of the inputs at these positions; () means any.
_JOINING = {
    "Concat": (), "SequenceConstruct": (), "SequenceInsert": (0, 1), "Pad": (0, 2),
    "ScatterElements": (0, 2), "ScatterND": (0, 2), "Where": (1, 2),
}  # fmt: skip
_ZERO_FROM_ZEROS = {"Add", "Max", "Mean", "Min", "Sub", "Sum"}
# These blend the parts of their inputs, so that none stays fixed by itself.
_BLENDING = re.compile("Attention|Conv|Einsum|GRU|Gemm|LSTM|MatMul|RNN")


def _sources(value: Value) -> list[Value]:
    if isinstance(value, Carried):
        return [value.initial] if value.initial else []
    if not isinstance(value, Output) or value.node.operator in _SHAPE_ONLY:
        return []
    node = value.node
    if node.operator in _KEEPING:
        return node.given(0)
    if node.operator == "If":
        return node.given() + [results[value.index] for results in node.inner_results]
    return node.given() + [result for results in node.inner_results for result in results]


def _needs(value: Value) -> list[Value]:
    """Returns the values to examine before `value`, but no constants, as most need not be read."""
    return [] if value.is_constant else [v for v in _sources(value) if not v.is_constant]


class Origins:
    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._known: dict[Value, Origin] = {}
        self._nonzero: dict[Value, NonZero] = {}
        self.unreadable: dict[Value, Exception] = {}

    def of(self, value: Value) -> Origin:
        return fold(value, self._known, _needs, self._find)

    def nonzero(self, value: Value) -> NonZero:
        return fold(value, self._nonzero, _needs, self._find_nonzero)

    def _array(self, value: Value) -> Array | None:
        """Returns a constant's numbers, or None if they cannot be read.

        A constant far upstream of a state need not be readable. It then proves nothing.
        """
        try:
            return None if value in self.unreadable else self._constants.array(value)
        except MemoryError:
            raise
        except Exception as error:
            self.unreadable[value] = error
            return None

    def _find(self, value: Value) -> Origin:
        if isinstance(value, Output):
            node = value.node
            if node.operator == "ConstantOfShape":
                return Origin.FIXED if self._constants.fill(node).any() else Origin.ZERO
            if not value.is_constant or node.operator in ("CastLike", "Expand", "Tile"):
                return self._of_result(node, _sources(value))
        if value.is_constant:
            array = self._array(value)
            return Origin.FIXED if array is None or array.any() else Origin.ZERO
        if isinstance(value, Carried) and value.initial:
            first = self.of(value.initial)
            return Origin.CARRIED if first == Origin.ZERO else max(first, Origin.DOUBTFUL)
        return Origin.INPUT if isinstance(value, Input) else Origin.DOUBTFUL

    def _highest(self, values: list[Value]) -> Origin:
        return max([Origin.FIXED, *(self.of(value) for value in values if not value.is_constant)])

    def _of_result(self, node: Node, sources: list[Value]) -> Origin:
        operator = node.operator
        self._constants.file.spend(_WORK_PER_SOURCE * len(sources), "following its states")
        if operator in _KEEPING:
            return self.of(sources[0])
        if operator in _PICKING:
            return self._picked(node, *sources[:2])
        if operator in _JOINING or operator == "If":
            parts = sources[1:] if operator == "If" else node.given(*_JOINING[operator])
            origins = set(map(self.of, parts))
            if node.attribute("value"):  # what Pad adds, before opset 11
                origins.add(Origin.FIXED)
            is_choice = operator in ("If", "Where") and max(origins) > Origin.ZERO
            if is_choice and self._highest(sources[:1]) == Origin.INPUT:
                return Origin.INPUT
            is_mixed = max(origins) > Origin.FIXED and origins & {Origin.FIXED, Origin.DOUBTFUL}
            return Origin.DOUBTFUL if is_mixed else max(origins)
        highest = self._highest(sources)
        if self._gives_zero(operator, sources, highest):
            return Origin.ZERO
        if highest == Origin.DOUBTFUL and _BLENDING.search(operator):
            return Origin.INPUT
        is_opaque = not node.is_standard and not _BLENDING.search(operator)
        if is_opaque or (node.inner_results and highest == Origin.CARRIED):
            return min(highest, Origin.DOUBTFUL)
        return highest

    def _gives_zero(self, operator: str, sources: list[Value], highest: Origin) -> bool:
        zeros = (self.of(value) == Origin.ZERO for value in sources)
        if operator == "Sub" and sources[0] is sources[-1]:
            return True
        if operator == "Mul" or (operator == "MatMul" and highest == Origin.FIXED):
            return any(zeros)
        if operator == "Div":
            return next(zeros)
        return operator in _ZERO_FROM_ZEROS and highest == Origin.FIXED and all(zeros)

    def _picked(self, node: Node, table: Value, *indices: Value) -> Origin:
        """Returns the origin of a look-up, which follows its indices only if the entries differ.

        PyTorch sorts a packed batch's state by a Gather, even if it is one learned row repeated.
        """
        origin, chooser = self.of(table), self._highest(list(indices))
        if origin != Origin.FIXED or chooser == Origin.FIXED or not table.is_constant:
            return origin
        if node.operator in ("Gather", "GatherElements"):
            array = self._array(table)
            if array is None:
                return Origin.DOUBTFUL
            self._constants.file.spend(array.size, f"the {node.operator} node {node.name!r}")
            entries = np.moveaxis(array, node.attribute("axis", 0), 0)
            if (entries == entries[:1]).all():
                return Origin.FIXED
        return chooser

    def _find_nonzero(self, value: Value) -> NonZero:
        node = value.node if isinstance(value, Output) else None
        if node and node.operator in ("Expand", "Tile"):  # which need not be made
            return self.nonzero(node.given()[0])
        if node and node.operator == "ConstantOfShape":
            return NonZero.ALL if self._constants.fill(node).any() else NonZero.NONE
        if value.is_constant:
            array = self._array(value)
            if array is None or not array.any():
                return NonZero.NONE
            return NonZero.ALL if array.all() else NonZero.SOME
        return self._nonzero_result(node, _sources(value)) if node else NonZero.NONE

    def _nonzero_result(self, node: Node, sources: list[Value]) -> NonZero:
        operator, parts = node.operator, map(self.nonzero, sources)
        if operator in _FAITHFUL or operator == "Div":
            return next(parts)
        if operator in _PICKING or operator == "Split":
            return NonZero.ALL if next(parts) == NonZero.ALL else NonZero.NONE
        if operator == "Concat":
            shown = set(parts)
            return shown.pop() if len(shown) == 1 else NonZero.SOME
        if operator == "Mul":
            shown = set(parts)
            return min(shown) if NonZero.ALL in shown else NonZero.NONE
        if operator in ("Add", "Sub", "Sum", "Cos", "Exp", "Sigmoid"):
            terms = [value for value in sources if self.of(value) != Origin.ZERO]
            if operator in ("Cos", "Exp", "Sigmoid"):
                return NonZero.NONE if terms else NonZero.ALL
            return self.nonzero(terms[0]) if len(terms) == 1 else NonZero.NONE
        return NonZero.NONE
