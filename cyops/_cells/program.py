"""The step of a cell, as a list of operations on rows of numbers.

A value has one row for each sequence, and a width. No operation mixes sequences.
"""

from collections.abc import Iterable, Sequence
from typing import Any

# An operation, its width, the numbers of its operands' nodes, and a detail that its name explains:
#   "state", "input"   the number of an array of (sequences, width) or (steps, sequences, width)
#   "row", "shared"    likewise, of a constant array of (sequences, width) or (width,)
#   "number"           the index of one of a call's numbers; for "literal", the number itself
#   "slice"            its first column
#   "product"          the number of an array, and whether that is (inputs, outputs), not the
#                      reverse. A second operand is added to the result
# "cat", "spread", "sum", "largest" and the rows of `OPERATIONS` have no detail.
Node = tuple[str, int, tuple[int, ...], Any]

LEAVES = ("state", "input", "row", "shared")


class Program:
    """A finished step. It is immutable, and equals any other with the same nodes and results."""

    __slots__ = ("_hash", "carried", "nodes", "outputs")

    def __init__(
        self, nodes: Sequence[Node], carried: Iterable[tuple[int, int]], outputs: Iterable[int]
    ) -> None:
        """`carried` pairs the node of each state with that of its next value."""
        self.nodes, self.carried, self.outputs = tuple(nodes), tuple(carried), tuple(outputs)
        self._hash = hash((self.nodes, self.carried, self.outputs))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        parts = other.nodes, other.carried, other.outputs
        return (self.nodes, self.carried, self.outputs) == parts


class Value:
    """A node under construction. Arithmetic with values and numbers adds nodes."""

    __slots__ = ("builder", "node", "width")

    def __init__(self, builder: "Builder", node: int, width: int) -> None:
        self.builder, self.node, self.width = builder, node, width

    def apply(self, operation: str, *others: "Operand") -> "Value":
        return self.builder.apply(operation, self, *others)

    def __add__(self, other: "Operand") -> "Value":
        return self.builder.apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.builder.apply("subtract", self, other)

    def __mul__(self, other: "Operand") -> "Value":
        return self.builder.apply("multiply", self, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.builder.apply("divide", self, other)

    def __rsub__(self, other: float) -> "Value":
        return self.builder.apply("subtract", other, self)

    def __rtruediv__(self, other: float) -> "Value":
        return self.builder.apply("divide", other, self)

    def __neg__(self) -> "Value":
        return self * -1.0

    def columns(self, start: int, stop: int) -> "Value":
        if stop - start == self.width:
            return self
        return self.builder.add("slice", stop - start, (self.node,), start)

    def fold(self, operation: str) -> "Value":
        """Reduces each row to its "sum", or to its "largest" element, which has no gradient."""
        return self if self.width == 1 else self.builder.add(operation, 1, (self.node,))

    def spread(self, width: int) -> "Value":
        if self.width == width:
            return self
        if self.width != 1:
            raise ValueError(f"a width of {self.width} does not broadcast to {width}")
        return self.builder.add("spread", width, (self.node,))

    def times(
        self, matrix: int, outputs: int, is_transposed: bool, addend: "Value | None" = None
    ) -> "Value":
        operands = (self.node,) if addend is None else (self.node, addend.spread(outputs).node)
        return self.builder.add("product", outputs, operands, (matrix, is_transposed))


Operand = Value | float


class Builder:
    """Collects the nodes of a program. A node that is added twice is kept only once."""

    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.numbers = {node: number for number, node in enumerate(nodes)}  # in order

    @property
    def nodes(self) -> list[Node]:
        return [*self.numbers]

    def add(
        self, operation: str, width: int, operands: tuple[int, ...] = (), detail: Any = None
    ) -> Value:
        numbers = self.numbers
        return Value(
            self, numbers.setdefault((operation, width, operands, detail), len(numbers)), width
        )

    def literal(self, number: float) -> Value:
        return self.add("literal", 1, (), float(number))

    def apply(self, operation: str, *operands: Operand) -> Value:
        """An operation on each element. Operands of width 1 are spread to the others' width."""
        width, values = 1, []
        for item in operands:  # a plain loop, as each traced operation comes through here
            values.append(value := item if isinstance(item, Value) else self.literal(item))
            width = value.width if value.width > width else width
        nodes = [
            value.node if value.width == width else value.spread(width).node for value in values
        ]
        return self.add(operation, width, tuple(nodes))

    def cat(self, parts: Sequence[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        return self.add("cat", sum([part.width for part in parts]), tuple([p.node for p in parts]))

    def program(self, carried: Iterable[tuple[Value, Value]], outputs: Iterable[Value]) -> Program:
        pairs = [(state.node, following.node) for state, following in carried]
        return Program(self.nodes, pairs, [value.node for value in outputs])


def ancestors(nodes: Sequence[Node], roots: Iterable[int], known: Any = ()) -> list[int]:
    """The roots and all that they are computed from, in order. It stops at a `known` node."""
    found = set(roots)
    for number in reversed(range(len(nodes))):
        if number in found and number not in known:
            found.update(nodes[number][2])
    return sorted(found)


def descendants(nodes: Sequence[Node], roots: Iterable[int], known: Any = ()) -> set[int]:
    """The roots and all that is computed from them. A `known` node is computed from nothing."""
    found = set(roots)
    for number, (_, _, operands, _) in enumerate(nodes):
        if number not in known and not found.isdisjoint(operands):
            found.add(number)
    return found
