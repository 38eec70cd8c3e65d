"""The backward step of a program, and what the forward step must keep for it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial, reduce
from itertools import accumulate, pairwise
from operator import add
from typing import Any, NamedTuple

from .operations import OPERATIONS, where
from .program import LEAVES, Builder, Node, Program, Value, ancestors, descendants

# A backward step has arrays of its own, which its nodes name by a kind and a number:
#   "grad"          the gradient of that array of the forward step
#   "grad_output"   the gradient of that output
#   "is_used"       for each sequence, whether anything uses the next value of that state
Key = tuple[str, int]

# The states through whose next values a node reaches a result, or None if it does so at every step.
_Users = frozenset[int] | None


class Derivative(NamedTuple):
    """A backward step. Its list of nodes starts with those of the forward step."""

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
    """Adds up the terms of a gradient. Each comes with the first of the columns that it covers."""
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


class _Part(NamedTuple):
    """One term of a node's gradient."""

    gradient: Value
    users: _Users
    start: int = 0  # its first column
    is_masked: bool = False  # whether it is already zero at the steps at which nothing uses it


class _Pass:
    """The backward step, with gradients for some outputs and for the next values of some states.

    At some steps nothing uses a state's next value, as at the last one if the final state has no
    gradient. The value's gradient is then zero, but zero times a slope may be NaN. So each term is
    masked at those steps, before it joins a gradient that is used.
    """

    def __init__(self, program: Program, needed: Collection[int]) -> None:
        self.nodes, self.builder, self.needed = program.nodes, Builder(program.nodes), needed
        self.parts: dict[int, list[_Part]] = defaultdict(list)
        self.totals: dict[int, Value] = {}
        self.users: dict[int, _Users] = {}
        self.has_masks = False
        self.result = Derivative([], [], [], [])

    def value(self, number: int) -> Value:
        return Value(self.builder, number, self.nodes[number][1])

    def carrier(self, leaf: int) -> Value:
        return self.builder.add("state", self.nodes[leaf][1], (), ("grad", self.nodes[leaf][3]))

    def flag(self, state: int) -> Value:
        return self.builder.add("state", 1, (), ("is_used", self.nodes[state][3]))

    def is_used(self, users: _Users, width: int = 1) -> Value:
        if not users:
            return self.builder.literal(users is None)
        # Spreading costs more than a maximum, so all sets of users share each flag's spread.
        flags = [self.flag(state).spread(width) for state in sorted(users)]
        return reduce(partial(self.builder.apply, "maximum"), flags)

    def masked(self, value: Value, users: _Users) -> Value:
        self.has_masks |= users is not None
        return value if users is None else where(self.is_used(users, value.width), value, 0)

    def gather(self, number: int) -> Value:
        """Notes the node's users, and gives its whole gradient. That of a leaf is masked."""
        operation, width, _, _ = self.nodes[number]
        sets: list[Any] = [part.users for part in self.parts[number]]
        self.users[number] = None if None in sets else frozenset().union(*sets)
        terms = []
        for gradient, users, start, is_masked in self.parts[number]:
            can_wait = users == self.users[number] and operation not in LEAVES
            terms.append(
                (start, gradient if is_masked or can_wait else self.masked(gradient, users))
            )
        return _total(self.builder, width, terms)

    def of_product(self, number: int, g: Value) -> list[Value]:
        _, _, operands, (matrix, is_transposed) = self.nodes[number]
        x = self.value(operands[0])
        if matrix in self.needed:
            pair = [self.masked(factor, self.users[number]) for factor in (g, x)]
            left, right = pair[::-1] if is_transposed else pair
            self.result.products.append((matrix, left.node, right.node))
        return [g.times(matrix, x.width, not is_transposed), g]

    def visit(self, number: int) -> None:
        operation, _, operands, detail = self.nodes[number]
        g = self.totals[number] = self.gather(number)
        values, gradients = [*map(self.value, operands)], []
        if operation == "input":
            self.result.stores.append((g.node, ("grad", detail)))
        elif operation in ("row", "shared"):
            self.result.carried.append((self.carrier(number).node, (self.carrier(number) + g).node))
        elif operation == "slice":
            self.parts[operands[0]].append(_Part(g, self.users[number], detail))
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
                self.parts[operand].append(_Part(gradient, self.users[number]))

    def run(
        self, program: Program, varied: set[int], states: set[int], steady: set[int], outputs: Any
    ) -> None:
        """The `states` have gradients at some steps, and the `steady` ones among them at all."""
        for state, following in program.carried:
            if state in states:
                users = None if state in steady else frozenset([state])
                self.parts[following].append(_Part(self.carrier(state), users, is_masked=True))
        for index in outputs:
            node = program.outputs[index]
            upstream = self.builder.add("input", self.nodes[node][1], (), ("grad_output", index))
            self.parts[node].append(_Part(upstream, None))
        for number in sorted(varied, reverse=True):
            if self.parts[number]:
                self.visit(number)
        for state in sorted(states):
            earlier = self.totals.get(state) or self.builder.literal(0).spread(self.nodes[state][1])
            self.result.carried.append((self.carrier(state).node, earlier.node))
        for state in sorted(states - steady) if self.has_masks else ():
            is_used = self.is_used(self.users.get(state, frozenset()))
            self.result.carried.append((self.flag(state).node, is_used.node))
        self.result.nodes.extend(self.builder.nodes)


def differentiate(
    program: Program, needed: Collection[int], upstream: Sequence[bool]
) -> Derivative:
    """Makes the backward step that gives the gradients of the `needed` arrays.

    `upstream` says which of the final states and outputs have a gradient.
    """
    varied, count = varied_nodes(program, needed), len(program.carried)
    given = [state for (state, _), has in zip(program.carried, upstream, strict=False) if has]
    outputs = [index for index, has in enumerate(upstream[count:]) if has]
    states = steady = varied.intersection(given)
    while True:  # each turn learns what holds one step further from the end
        step = _Pass(program, needed)
        step.run(program, varied, states, steady, outputs)
        reached = {state for state, _ in program.carried if state in step.users}
        still_steady = {state for state in steady & reached if step.users[state] is None}
        if reached <= states and still_steady == steady:
            return step.result
        states, steady = states | reached, still_steady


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
