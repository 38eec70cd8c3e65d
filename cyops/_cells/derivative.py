"""The backward step of a program, and what the forward step must keep for it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from operator import add
from typing import Any, NamedTuple

from .operations import OPERATIONS
from .program import LEAVES, Builder, Node, Program, Value, ancestors, descendants

# A backward step has arrays of its own, which its nodes name by a kind and a number: "grad" and
# the number of an array of the forward step, or "grad_output" and the number of an output.
Key = tuple[str, int]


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


def _varied(program: Program, needed: Collection[int]) -> set[int]:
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


def _one_step(
    program: Program, varied: set[int], needed: Collection[int], states: set[int], outputs: Any
) -> tuple[Derivative, set[int]]:
    """With gradients for the next values of these states. It also gives the states that get one."""
    builder, nodes = Builder(program.nodes), program.nodes
    values = [Value(builder, number, node[1]) for number, node in enumerate(nodes)]
    parts: dict[int, list[tuple[int, Value]]] = defaultdict(list)
    result, totals = Derivative([], [], [], []), {}

    def carrier(leaf: int) -> Value:
        return builder.add("state", nodes[leaf][1], (), ("grad", nodes[leaf][3]))

    for state, following in program.carried:
        if state in states:
            parts[following].append((0, carrier(state)))
    for index in outputs:
        node = program.outputs[index]
        parts[node].append((0, builder.add("input", nodes[node][1], (), ("grad_output", index))))

    for number in sorted(varied, reverse=True):
        if not parts[number]:
            continue
        operation, width, operands, detail = nodes[number]
        g = totals[number] = _total(builder, width, parts[number])
        gradients: Any = ()
        if operation == "input":
            result.stores.append((g.node, ("grad", detail)))
        elif operation in ("row", "shared"):
            result.carried.append((carrier(number).node, (carrier(number) + g).node))
        elif operation == "slice":
            parts[operands[0]].append((detail, g))
        elif operation == "cat":
            ends = [*accumulate([0, *[nodes[operand][1] for operand in operands]])]
            gradients = [g.columns(*edges) for edges in pairwise(ends)]
        elif operation == "spread":
            gradients = [g.fold("sum")]
        elif operation == "sum":
            gradients = [g.spread(nodes[operands[0]][1])]
        elif operation == "product":
            matrix, is_transposed = detail
            gradients = [g.times(matrix, nodes[operands[0]][1], not is_transposed), g]
            if matrix in needed:
                pair = (operands[0], g.node) if is_transposed else (g.node, operands[0])
                result.products.append((matrix, *pair))
        elif operation != "state":
            derivative: Any = OPERATIONS[operation].derivative
            gradients = derivative(g, values[number], *[values[operand] for operand in operands])
        for operand, gradient in zip(operands, gradients, strict=False):
            if gradient is not None:
                parts[operand].append((0, gradient))

    for state in sorted(states):
        earlier = totals.get(state) or builder.literal(0).spread(nodes[state][1])
        result.carried.append((carrier(state).node, earlier.node))
    result.nodes.extend(builder.nodes)
    return result, {state for state, _ in program.carried if state in totals}


def differentiate(
    program: Program, needed: Collection[int], upstream: Sequence[bool]
) -> Derivative:
    """For the `needed` arrays. `upstream` says which final states and outputs have a gradient."""
    varied, count = _varied(program, needed), len(program.carried)
    given = [state for (state, _), has in zip(program.carried, upstream, strict=False) if has]
    states = varied.intersection(given)
    outputs = [index for index, has in enumerate(upstream[count:]) if has]
    while True:
        derivative, reached = _one_step(program, varied, needed, states, outputs)
        if reached <= states:
            return derivative
        states |= reached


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
