"""Some nodes of a program as instructions for the kernel, with a place in memory for each value."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, count
from typing import Any, NamedTuple

import numpy as np

from .._checks import Array
from .._kernels import FLOAT32
from .operations import OPERATIONS
from .program import Node, ancestors, descendants

IN_REGISTERS, ON_TAPE, IN_CHUNK = range(3)
# The most reals in a vector. A product writes whole vectors. A narrower value is kept without gaps
# between its rows, so that one vector takes several of them.
VECTOR = 16
_OPCODES = {name: number for number, name in enumerate(FLOAT32.CELL_OPCODES)}
_FIRST_CACHE, _SECOND_CACHE = 12 << 10, 128 << 10  # the reals that a tile may fill of them


class Place(NamedTuple):
    space: int
    offset: int  # the reals before it for each row of its space; at first, a register's number
    stride: int  # 0 if all rows share one
    column: int = 0

    def moved(self, columns: int) -> "Place":
        return self._replace(column=self.column + columns)

    @property
    def register(self) -> int | None:
        return self.offset if self.space == IN_REGISTERS else None


class _Instruction(NamedTuple):
    opcode: str
    width: int
    which: int  # the number of its array, number or matrix
    places: list[Place]  # the target, and then the operands

    def may_overwrite(self, register: int | None, width: int) -> bool:
        """Whether the instruction may write its result over `register`, one of its operands."""
        is_elementwise = _OPCODES[self.opcode] < _OPCODES["fill"] and self.width == width
        reads = [place for place in self.places if place.register == register]
        return is_elementwise and all(place[2:] == (width, 0) for place in reads)


class Routine(NamedTuple):
    """A finished list of instructions, in the form that the kernel `run_cell` takes."""

    code: Array  # a row for each instruction
    body: int  # the first instruction of a step; those before it open a tile
    closing: int  # the first after a step's
    carries: bool  # whether it takes a tile of sequences through the steps, and not just any rows
    register_width: int
    tile_rows: int  # the most
    work: float  # operations on reals, for each row


class _Writer:
    def __init__(
        self, nodes: Sequence[Node], sources: Mapping[int, Place], index_of: Callable[[Node], int]
    ) -> None:
        self.nodes, self.places, self.index_of = nodes, dict(sources), index_of
        kinds = defaultdict(list)
        for number, node in enumerate(nodes):
            kinds[node[0]].append(number)
        self.changing = descendants(nodes, [*sources, *kinds["state"], *kinds["input"]])
        self.unshared = descendants(nodes, [*self.changing, *kinds["row"]])
        self.opening: list[_Instruction] = []
        self.body: list[_Instruction] = []
        self.closing: list[_Instruction] = []
        self.register_widths: dict[int, int] = {}
        self.numbers = count()

    def register(self, width: int, is_shared: bool = False) -> Place:
        number = next(self.numbers)
        self.register_widths[number] = width
        return Place(IN_REGISTERS, number, 0 if is_shared and width >= VECTOR else width)

    def choose_places(self, order: Sequence[int], homes: Mapping[int, Place]) -> None:
        """Gives each node a register, or its home on the tape or in the chunk.

        It goes from the last node back, so that the parts of a `cat` can be computed straight into
        their columns of its result.
        """
        wishes = dict(homes)
        for number in reversed(order):
            operation, width, operands, _ = self.nodes[number]
            if number in self.places or (operation == "slice" and width >= VECTOR):
                continue
            if operation == "product" and width % VECTOR:
                place = self.register(width + -width % VECTOR)
            elif operation == "state" or number not in self.changing or number not in wishes:
                place = self.register(width, number not in self.unshared)
            else:
                place = wishes[number]
            self.places[number] = place
            widths = [self.nodes[part][1] for part in operands] if operation == "cat" else []
            for part, size, end in zip(operands, widths, accumulate(widths), strict=False):
                if size >= VECTOR:
                    wishes.setdefault(part, place.moved(end - size))

    def write(self, number: int) -> None:
        node = operation, width, operands, detail = self.nodes[number]
        code = self.body if number in self.changing and operation != "state" else self.opening
        given = [self.places[operand] for operand in operands]
        if operation == "slice" and width >= VECTOR:
            self.places[number] = given[0].moved(detail)
            return
        target = self.places[number]
        if operation == "slice":
            self.copy(code, target, given[0].moved(detail), width)
        elif operation == "cat":
            for operand, place in zip(operands, given, strict=True):
                self.copy(code, target, place, self.nodes[operand][1])
                target = target.moved(self.nodes[operand][1])
        elif operation in OPERATIONS:
            code.append(_Instruction(OPERATIONS[operation].kernel, width, 0, [target, *given]))
        elif operation in ("spread", "sum", "largest"):
            width = max(width, self.nodes[operands[0]][1])
            code.append(_Instruction(operation, width, 0, [target, *given]))
        else:
            opcode = {"product": "product", "number": "fill", "literal": "fill"}.get(operation)
            code.append(
                _Instruction(opcode or "load", width, self.index_of(node), [target, *given])
            )

    @staticmethod
    def copy(code: list[_Instruction], target: Place, source: Place, width: int) -> None:
        if target != source:
            code.append(_Instruction("copy", width, 0, [target, source]))

    def carry(self, carried: Sequence[tuple[int, int]]) -> None:
        """Writes the end of a step, at which each state takes its next value.

        All states change at once. So a state that is another's next value is first put aside.
        """
        states, moves = {self.places[state].register for state, _ in carried}, []
        for state, following in carried:
            target, source, width = self.places[state], self.places[following], self.nodes[state][1]
            if source.register in states and source != target:
                self.copy(self.body, aside := self.register(width), source, width)
                source = aside
            moves.append((target, source, width))
            index = self.index_of(self.nodes[state])
            self.closing.append(_Instruction("store", width, index, [target, target]))
        for move in moves:
            self.copy(self.body, *move)
        for target, source, _ in moves:
            self._compute_in_place(target, source)

    def _compute_in_place(self, state: Place, source: Place) -> None:
        """Computes a state's next value in its own register, if the old one is dead by then."""
        body, copy = self.body, _Instruction("copy", state.stride, 0, [state, source])
        writers = [n for n, item in enumerate(body) if item.places[0].register == source.register]
        is_whole = source == state._replace(offset=source.offset)
        is_constant = any(item.places[0].register == source.register for item in self.opening)
        if is_constant or not (is_whole and writers and copy in body):
            return
        first, others = body[writers[0]], [item for item in body[writers[0] + 1 :] if item != copy]
        reads = any(place.register == state.register for place in first.places)
        if reads and not first.may_overwrite(state.register, state.stride):
            return
        if any(place.register == state.register for item in others for place in item.places):
            return
        body.remove(copy)
        for item in body:
            item.places[:] = [
                place._replace(offset=state.offset) if place.register == source.register else place
                for place in item.places
            ]

    def lay_out_registers(self) -> tuple[dict[int, int], int]:
        """Gives each register's offset, and the total width of the registers.

        Within a step, the memory of a register that is no longer read goes to a later one.
        """
        last_uses = {place.register: n for n, item in enumerate(self.body) for place in item.places}
        lasting = {place.register for item in self.opening for place in item.places}
        offsets: dict[int, int] = {}
        free: dict[int, list[int]] = defaultdict(list)
        total = 0
        for n, item in enumerate([*self.opening, *self.body], -len(self.opening)):
            registers = sorted({p.offset for p in item.places if p.space == IN_REGISTERS})
            dying = [r for r in registers if r not in lasting and last_uses[r] == n]
            target = item.places[0].register
            if target is not None and target not in offsets:
                width = self.register_widths[target]
                spent = [r for r in dying if r != target and item.may_overwrite(r, width)]
                if spent:
                    dying.remove(spent[0])
                    free[width].append(offsets[spent[0]])
                offsets[target] = free[width].pop() if free[width] else total
                total = max(total, offsets[target] + width)
            for register in dying:
                free[self.register_widths[register]].append(offsets[register])
        return offsets, total


def _encoded(item: _Instruction, offsets: Mapping[int, int]) -> list[int]:
    places = [
        place if place.register is None else place._replace(offset=offsets[place.offset])
        for place in item.places
    ]
    is_flat = all(place.stride == item.width for place in places)
    is_flat = len(places) == 2 if item.opcode == "product" else is_flat
    places += places[-1:] * (4 - len(places))
    return [_OPCODES[item.opcode], item.width, item.which, is_flat, *sum(places, ())]


def write_routine(
    nodes: Sequence[Node],
    sources: Mapping[int, Place],
    homes: Mapping[int, Place],
    stores: Sequence[tuple[int, int]],
    carried: Sequence[tuple[int, int]] | None,
    index_of: Callable[[Node], int],
) -> Routine:
    """The code that leaves nodes in their `homes`, stores some in arrays and carries the states.

    `sources` are the nodes that already lie on the tape or in the chunk. `index_of` gives the
    kernel's number for the array, number or matrix that a node reads. `carried` is None if the
    rows are independent of their sequences: no state, and no constant with a row for each sequence.
    """
    carries, carried = carried is not None, carried or []
    roots = [*homes, *[node for node, _ in stores], *[node for pair in carried for node in pair]]
    writer, order = _Writer(nodes, sources, index_of), ancestors(nodes, roots, sources)
    writer.choose_places(order, homes)
    for number in order:
        if number not in sources:
            writer.write(number)
        place, width = writer.places[number], nodes[number][1]
        writer.copy(writer.body, homes.get(number, place), place, width)
        arrays = [array for node, array in stores if node == number]
        writer.body += [_Instruction("store", width, array, [place, place]) for array in arrays]
    writer.carry(carried)

    offsets, width = writer.lay_out_registers()
    items = [*writer.opening, *writer.body, *writer.closing]
    code = np.array([_encoded(item, offsets) for item in items], np.int64)
    products: Any = [nodes[n] for n in order if nodes[n][0] == "product" and n not in sources]
    weights = sum(outputs * nodes[operands[0]][1] for _, outputs, operands, _ in products)
    # Weights that do not fit the second cache are read once for many rows.
    least_rows = 16 if carried and weights <= _SECOND_CACHE else 64
    tile_rows = max(least_rows, _FIRST_CACHE // max(width, 1) // 8 * 8)
    work = weights + 6 * sum(item.width for item in writer.body)
    bounds = len(writer.opening), len(writer.opening) + len(writer.body)
    return Routine(code, *bounds, carries, width, tile_rows, work)
