"""A forward or backward step, cut into the routines that run in turn over a chunk of steps.

Only products that feed a state and depend on one need to go step by step. The others are taken out
to an early or a late routine, where any rows make a tile. The routines meet in the chunk's memory.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from .derivative import Derivative, differentiate, nodes_to_keep, varied_nodes
from .program import Node, Program, ancestors, descendants
from .routine import IN_CHUNK, ON_TAPE, Place, Routine, write_routine


class Plan(NamedTuple):
    routines: list[Routine]
    arrays: list[Any]  # those that the routines read or write, as the nodes name them
    matrices: list[tuple[int, bool]]  # likewise
    numbers: list[Node]  # and the nodes of its numbers and literals
    tape_width: int
    chunk_width: int
    products: list[tuple[int, Place, Place]]  # as in a `Derivative`


def _laid_out(nodes: Sequence[Node], numbers: Iterable[int], space: int) -> dict[int, Place]:
    places, offset = {}, 0
    for number in sorted(set(numbers)):
        places[number] = Place(space, offset, nodes[number][1])
        offset += nodes[number][1]
    return places


def _index(table: list[Any], key: Hashable) -> int:
    if key not in table:
        table.append(key)
    return table.index(key)


def _stages(
    step: Derivative, tape: Mapping[int, Place], roots: Sequence[int]
) -> tuple[dict[int, int], set[int]]:
    """Decides whether each node that is used is computed early (0), in the loop (1) or late (2).

    It also gives the nodes that depend on a state, or on a constant with a row for each sequence.
    """
    nodes = step.nodes
    used = [n for n in ancestors(nodes, roots, tape) if n not in tape]
    own = [number for number in used if nodes[number][0] in ("state", "row")]
    looping = descendants(nodes, own, tape)
    fed_back = ancestors(nodes, [node for _, node in step.carried], tape)
    products = {number for number in used if nodes[number][0] == "product"}
    early = set(ancestors(nodes, products - looping, tape))
    late = descendants(nodes, (products & looping).difference(fed_back), tape)
    return {n: 0 if n in early else 2 if n in late else 1 for n in used}, looping


def _plan(step: Derivative, tape: Mapping[int, Place], writes_tape: bool) -> Plan:
    nodes, known = step.nodes, {} if writes_tape else tape
    stage, looping = _stages(step, known, [*step.roots(), *(tape if writes_tape else ())])
    # An early product is passed on, but what is cheaper is computed again by each routine that can.
    passed = {n for n in stage if stage[n] == 0 and nodes[n][0] == "product"}
    later_reads = {operand for n in stage if stage[n] == 2 for operand in nodes[n][2]}
    passed |= {n for n in later_reads & looping if stage[n] == 1}
    factors = {node for _, *pair in step.products for node in pair}
    chunk = _laid_out(nodes, (passed | factors) - tape.keys(), IN_CHUNK)
    homes = {**chunk, **tape}

    tape_width, chunk_width = [sum(p.stride for p in space.values()) for space in (tape, chunk)]
    plan = Plan([], [], [], [], tape_width, chunk_width, [])

    def index_of(node: Node) -> int:
        operation, _, _, detail = node
        if operation in ("number", "literal"):
            return _index(plan.numbers, node)
        return _index(plan.matrices if operation == "product" else plan.arrays, detail)

    sources = dict(known)
    for now in range(3):
        written = {n: place for n, place in homes.items() if stage.get(n) == now}
        stores = [(n, _index(plan.arrays, key)) for n, key in step.stores if stage.get(n, 1) == now]
        carried = step.carried if now == 1 else None
        if written or stores or carried:
            plan.routines.append(write_routine(nodes, sources, written, stores, carried, index_of))
        sources |= written
    plan.products.extend(
        (matrix, homes[left], homes[right]) for matrix, left, right in step.products
    )
    return plan


@lru_cache(maxsize=256)
def _tape(program: Program, needed: frozenset[int]) -> dict[int, Place]:
    everything = [True] * (len(program.carried) + len(program.outputs))
    kept = nodes_to_keep(program, differentiate(program, needed, everything)) if needed else []
    return _laid_out(program.nodes, kept, ON_TAPE)


@lru_cache(maxsize=256)
def forward_plan(program: Program, needed: frozenset[int]) -> Plan:
    """Plans the forward pass, with a tape for the gradients of the `needed` arrays.

    The plan calls the array of the nth output ("output", n).
    """
    stores = [(node, ("output", index)) for index, node in enumerate(program.outputs)]
    step = Derivative([*program.nodes], [*program.carried], stores, [])
    return _plan(step, _tape(program, needed), True)


@lru_cache(maxsize=256)
def backward_plan(program: Program, needed: frozenset[int], upstream: tuple[bool, ...]) -> Plan:
    step = differentiate(program, needed, upstream)
    return _plan(step, _tape(program, needed), False)


@lru_cache(maxsize=256)
def constant_results(program: Program, needed: frozenset[int]) -> list[int]:
    """The numbers of the final states and outputs that depend on none of the `needed` arrays."""
    results = [*[state for state, _ in program.carried], *program.outputs]
    varied = varied_nodes(program, needed)
    return [number for number, node in enumerate(results) if node not in varied]
