"""The backward step of a program, and what the forward step must keep for it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from operator import add
from typing import Any, NamedTuple

from .operations import OPERATIONS, where
from .program import LEAVES, Builder, Node, Program, Value, ancestors, descendants

# A backward step has arrays of its own, which its nodes name by a kind and a number: "grad" and
# the number of an array of the forward step, or "grad_output" and the number of an output.
Key = tuple[str, int]
IS_NOT_LAST: Key = ("flag", 0)  # a state of the backward step, which starts as zeros


class Derivative(NamedTuple):
    """Its nodes start with those of the forward step."""

    nodes: list[Node]
    # The gradients of states, and each sequence's sums of those of constants.
    carried: list[tuple[int, int]]
    stores: list[tuple[int, Key]]  # the gradients of inputs
    # A matrix's gradient is the sum of left.T @ right over all rows: (its array, left, right).
    products: list[tuple[int, int, int]]

    def roots(self) -> list[int]:
        pairs = [node for _, *pair in self.products for node in pair]
        return [*[node for _, node in self.carried], *[node for node, _ in self.stores], *pairs]


def _has_derivative(operation: str) -> bool:
    entry = OPERATIONS.get(operation)
    return operation != "largest" and (entry is None or entry.derivative is not None)


def varied_nodes(program: Program, needed: Collection[int]) -> set[int]:
    """The nodes that depend on a needed array, at this step or through a state."""
    nodes = program.nodes
    flat = {number for number, node in enumerate(nodes) if not _has_derivative(node[0])}
    varied = {
        number
        for number, (operation, _, _, detail) in enumerate(nodes)
        if (operation in LEAVES and detail in needed)
        or (operation == "product" and detail[0] in needed)
    }
    while True:
        varied = descendants(nodes, varied, flat)
        states = {state for state, following in program.carried if following in varied}
        if states <= varied:
            return varied
        varied |= states


def _total(builder: Builder, width: int, parts: Sequence[tuple[int, Value]]) -> Value:
    """The sum of gradients that each cover some columns, from the one that is paired with it."""
    whole = [part for _, part in parts if part.width == width]
    parts = [(start, part) for start, part in parts if part.width < width]
    edges = {0, width, *[edge for start, part in parts for edge in (start, start + part.width)]}
    pieces = []
    for low, high in pairwise(sorted(edges)) if parts else ():
        terms = [
            part.columns(low - start, high - start)
            for start, part in parts
            if start <= low < start + part.width
        ]
        pieces.append(reduce(add, terms) if terms else builder.literal(0).spread(high - low))
    return reduce(add, [*whole, builder.cat(pieces)] if pieces else whole)


class _Pass:
    """The backward step, with gradients for some outputs and for the next values of some states.

    At a sequence's last step, nothing may use the next state. Its gradient is then zero, but zero
    times a slope may be NaN. So what comes from a node that is not `always` used is dropped there.
    """

    def __init__(self, program: Program, needed: Collection[int], always: Any) -> None:
        self.nodes, self.builder = program.nodes, Builder(program.nodes)
        self.needed, self.always = needed, always
        self.parts: dict[int, list[tuple[int, Value]]] = defaultdict(list)
        self.totals: dict[int, Value] = {}
        self.result = Derivative([], [], [], [])

    def value(self, number: int) -> Value:
        return Value(self.builder, number, self.nodes[number][1])

    def carrier(self, leaf: int) -> Value:
        return self.builder.add("state", self.nodes[leaf][1], (), ("grad", self.nodes[leaf][3]))

    def is_idle_at_last(self, number: int) -> bool:
        return not (self.always is None or number in self.always)

    def unless_last(self, value: Value) -> Value:
        flag = self.builder.add("state", 1, (), IS_NOT_LAST)
        pair = flag.node, self.builder.literal(1).node
        if pair not in self.result.carried:
            self.result.carried.append(pair)
        return where(flag, value, 0)

    def pass_on(self, source: int, operand: int, gradient: Value, start: int = 0) -> None:
        goes_on = self.is_idle_at_last(operand) and self.nodes[operand][0] not in LEAVES
        if self.is_idle_at_last(source) and not goes_on:
            gradient = self.unless_last(gradient)
        self.parts[operand].append((start, gradient))

    def of_product(self, number: int, g: Value) -> list[Value]:
        _, _, operands, (matrix, is_transposed) = self.nodes[number]
        x = self.value(operands[0])
        if matrix in self.needed:
            pair = [self.unless_last(v) if self.is_idle_at_last(number) else v for v in (g, x)]
            left, right = pair[::-1] if is_transposed else pair
            self.result.products.append((matrix, left.node, right.node))
        return [g.times(matrix, x.width, not is_transposed), g]

    def visit(self, number: int) -> None:
        operation, width, operands, detail = self.nodes[number]
        g = self.totals[number] = _total(self.builder, width, self.parts[number])
        values, gradients = [*map(self.value, operands)], []
        if operation == "input":
            self.result.stores.append((g.node, ("grad", detail)))
        elif operation in ("row", "shared"):
            self.result.carried.append((self.carrier(number).node, (self.carrier(number) + g).node))
        elif operation == "slice":
            self.pass_on(number, operands[0], g, detail)
        elif operation == "cat":
            edges = accumulate([value.width for value in values], initial=0)
            gradients = [g.columns(*pair) for pair in pairwise(edges)]
        elif operation == "spread":
            gradients = [g.fold("sum")]
        elif operation == "sum":
            gradients = [g.spread(values[0].width)]
        elif operation == "product":
            gradients = self.of_product(number, g)
        elif operation != "state":
            derivative: Any = OPERATIONS[operation].derivative
            gradients = derivative(g, self.value(number), *values)
        for operand, gradient in zip(operands, gradients, strict=False):
            if gradient is not None:
                self.pass_on(number, operand, gradient)

    def run(self, program: Program, varied: set[int], states: set[int], outputs: Any) -> None:
        for state, following in program.carried:
            if state in states:
                self.parts[following].append((0, self.carrier(state)))
        for index in outputs:
            node = program.outputs[index]
            upstream = self.builder.add("input", self.nodes[node][1], (), ("grad_output", index))
            self.parts[node].append((0, upstream))
        for number in sorted(varied, reverse=True):
            if self.parts[number]:
                self.visit(number)
        for state in sorted(states):
            earlier = self.totals.get(state) or self.builder.literal(0).spread(self.nodes[state][1])
            self.result.carried.append((self.carrier(state).node, earlier.node))
        self.result.nodes.extend(self.builder.nodes)


def differentiate(
    program: Program, needed: Collection[int], upstream: Sequence[bool]
) -> Derivative:
    """For the `needed` arrays. `upstream` says which final states and outputs have a gradient."""
    varied, count = varied_nodes(program, needed), len(program.carried)
    given = [state for (state, _), has in zip(program.carried, upstream, strict=False) if has]
    outputs = [index for index, has in enumerate(upstream[count:]) if has]
    states, always = varied.intersection(given), None
    while True:  # each turn adds the states whose gradients come from a later step
        step = _Pass(program, needed, always)
        step.run(program, varied, states, outputs)
        reached = {state for state, _ in program.carried if state in step.totals}
        if reached <= states:
            return step.result
        states, always = states | reached, step.totals if always is None else always


def nodes_to_keep(program: Program, derivative: Derivative) -> list[int]:
    """The nodes of the forward step that go on the tape.

    The backward step reads the inputs and constants again, and computes again whatever follows from
    those and the tape without a product. That takes less time than moving it through memory.
    """
    count = len(program.nodes)
    wanted = set(ancestors(derivative.nodes, derivative.roots(), range(count)))
    kept: list[int] = []
    at_hand: set[int] = set()
    for number, (operation, _, operands, _) in enumerate(program.nodes):
        if operation not in ("state", "product") and at_hand.issuperset(operands):
            at_hand.add(number)
        elif number in wanted:
            kept.append(number)
            at_hand.add(number)
    return kept
