"""A layer's options: checked, normalised, and turned into formulas and weight shapes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .._activations import Activation, checked_activation, plain_activation
from .._checks import choice, flag, float_dtype, integer, number
from .._quantized import INTEGER_DTYPES, checked_quantisation
from .kinds import KINDS, NONLINEARITIES, CellWeights, Formula

_COMMON_OPTIONS = (
    "input_size", "hidden_size", "num_layers", "bidirectional", "reverse", "bias", "clip",
)  # fmt: skip
_OWN_DEFAULTS = {name: value for kind in KINDS.values() for name, value in kind.options.items()}


class Spec(NamedTuple):
    kind: str  # a key of KINDS
    input_size: int
    hidden_size: int
    num_layers: int
    bidirectional: bool
    reverse: bool
    bias: bool
    activations: tuple[Activation, ...] | None  # for one direction, or for each in turn
    clip: float | None
    dtype: np.dtype
    proj_size: int
    peepholes: bool
    reset_after: bool
    nonlinearity: str
    weight_dtype: str | None  # "int8" or "int16" if quantised
    input_dtype: str | None  # if quantised, the type of the first layer's input product

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def output_size(self) -> int:
        """The size of h, which is the number of outputs of one direction."""
        return self.proj_size or self.hidden_size

    @property
    def fan_in(self) -> int:
        """The n for which random weights are uniform within 1 / sqrt(n)."""
        return self.hidden_size

    def config(self) -> dict[str, Any]:
        """The constructor's arguments, in types that JSON can hold."""
        names = (*_COMMON_OPTIONS, *KINDS[self.kind].options)
        config = {name: getattr(self, name) for name in names}
        activations = self.activations and [*map(plain_activation, self.activations)]
        config |= {"activations": activations, "dtype": self.dtype.name}
        if self.weight_dtype:
            config |= {"weight_dtype": self.weight_dtype, "input_dtype": self.input_dtype}
        return config

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The size of h, followed by the size of c if the cell has one."""
        has_cell_state = KINDS[self.kind].has_cell_state
        return (self.output_size, self.hidden_size) if has_cell_state else (self.output_size,)

    def formulas(self) -> list[Formula]:
        """Returns the formula of each direction."""
        kind = KINDS[self.kind]
        roles = list(kind.activations)
        formulas = []
        for direction in range(self.directions):
            activations: dict[str, Any] = {"candidate": (self.nonlinearity, 0.0, 0.0)}
            if self.activations:
                own = self.activations[-len(roles) :] if direction else self.activations
                activations = dict(zip(roles, own, strict=False))
            formulas.append(
                Formula(
                    kind.cell,
                    tuple(range(kind.gates)),
                    clip=self.clip or math.inf,
                    reverse=self.reverse or direction == 1,
                    reset_after=self.reset_after,
                    **activations,
                )
            )
        return formulas

    def cell_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of one cell's weights in `layer`, by the fields of `CellWeights`."""
        rows = KINDS[self.kind].gates * self.hidden_size
        inputs = self.directions * self.output_size if layer else self.input_size
        shapes = [
            (rows, inputs),
            (rows, self.output_size),
            *[(rows,) if self.bias else None] * 2,
            (self.proj_size, self.hidden_size) if self.proj_size else None,
            (3 * self.hidden_size,) if self.peepholes else None,
        ]
        return {
            name: shape for name, shape in zip(CellWeights._fields, shapes, strict=True) if shape
        }

    def cells(self) -> Iterator[tuple[int, str]]:
        """Each cell's layer and the suffix of its weights' names, in the order of the state."""
        for layer in range(self.num_layers):
            for suffix in ("", "_reverse")[: self.directions]:
                yield layer, f"_l{layer}{suffix}"

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns each weight's shape by its name. The dict is cached, so do not change it."""
        return _weight_shapes(self)

    def integer_dtypes(self) -> dict[str, str]:
        """Returns the integer type of each quantised matrix, under its key in `state_dict`."""
        if not self.weight_dtype:
            return {}
        dtypes = {
            name: self.input_dtype if name.startswith("weight_ih_l0") else self.weight_dtype
            for name, shape in self.weight_shapes().items()
            if len(shape) == 2
        }
        return {name: dtype for name, dtype in dtypes.items() if dtype in INTEGER_DTYPES}

    def weight_count(self) -> int:
        first, upper = (sum(map(math.prod, self.cell_shapes(layer).values())) for layer in (0, 1))
        return self.directions * (first + (self.num_layers - 1) * upper)


@lru_cache(maxsize=64)  # called in every step of training
def _weight_shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    return {
        field + suffix: shape
        for layer, suffix in spec.cells()
        for field, shape in spec.cell_shapes(layer).items()
    }


@lru_cache(maxsize=64)  # called in every step of training
def _cell_names(spec: Spec) -> list[list[str]]:
    """For each cell, the name of each field of `CellWeights`."""
    return [[field + suffix for field in CellWeights._fields] for _, suffix in spec.cells()]


def to_cells(spec: Spec, weights: Mapping[str, Any]) -> list[CellWeights]:
    return [CellWeights._make(map(weights.get, names)) for names in _cell_names(spec)]


def name_cells(spec: Spec, cells: Iterable[CellWeights]) -> dict[str, Any]:
    return {
        name: array
        for names, cell in zip(_cell_names(spec), cells, strict=True)
        for name, array in zip(names, cell, strict=True)
        if array is not None
    }


def _activations(value: Any, count: int, directions: int) -> tuple[Activation, ...] | None:
    if value is None:
        return None
    if isinstance(value, (str, bytes)):
        value = [value]
    if not isinstance(value, Sequence):
        raise TypeError(f"activations must be a list of names, got {value!r}")
    if len(value) not in (count, count * directions):
        each = f", or {count} for each direction" if directions == 2 else ""
        raise ValueError(f"activations must list {count}{each}, got {len(value)}: {value!r}")
    return tuple(checked_activation(f"activations[{i}]", item) for i, item in enumerate(value))


def make_spec(
    kind: str,
    input_size: int,
    hidden_size: int,
    num_layers: int = 1,
    *,
    bidirectional: bool = False,
    reverse: bool = False,
    bias: bool = True,
    activations: Any = None,
    clip: float | None = None,
    dtype: DTypeLike = np.float32,
    weight_dtype: DTypeLike | None = None,
    input_dtype: DTypeLike | None = None,
    **own_options: Any,
) -> Spec:
    """Checks a recurrent layer's options, and returns them as a `Spec`.

    `own_options` are those that only this kind of layer takes, such as an LSTM's `proj_size`. The
    fields for the options of other kinds get their defaults.
    """
    foreign = sorted(own_options.keys() - KINDS[kind].options.keys())
    if foreign:
        raise ValueError(f"the options must be those of {kind}, got {', '.join(foreign)}")
    options = _OWN_DEFAULTS | own_options
    bidirectional, reverse = flag("bidirectional", bidirectional), flag("reverse", reverse)
    if bidirectional and reverse:
        raise ValueError("reverse must be False for a bidirectional layer, got True")
    if clip is not None and not number("clip", clip) > 0:
        raise ValueError(f"clip must be positive or None, got {clip}")
    activations = _activations(activations, len(KINDS[kind].activations), 1 + bidirectional)
    nonlinearity = choice("nonlinearity", options["nonlinearity"], NONLINEARITIES)
    if nonlinearity != "tanh" and any(name != nonlinearity for name, _, _ in activations or ()):
        raise ValueError(
            f"nonlinearity must be left out or agree with activations, got {nonlinearity!r}"
        )
    dtype = float_dtype("dtype", dtype)
    return Spec(
        kind,
        integer("input_size", input_size, minimum=1),
        integer("hidden_size", hidden_size, minimum=1),
        integer("num_layers", num_layers, minimum=1),
        bidirectional,
        reverse,
        flag("bias", bias),
        activations,
        None if clip is None or math.isinf(clip) else float(clip),
        dtype,
        integer("proj_size", options["proj_size"], minimum=0),
        flag("peepholes", options["peepholes"]),
        flag("reset_after", options["reset_after"]),
        nonlinearity,
        *checked_quantisation(weight_dtype, input_dtype, dtype),
    )
