"""The lengths of a batch of sequences, and the rows of an array that their steps occupy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._checks import any_array, flag, whole_numbers
from ._kernels import host

Indices = NDArray[np.int64]
plain_lengths = host.plain_lengths
_new_tuple = tuple.__new__
_MOST_CACHED = 64  # shapes
_LARGEST_CACHED = 4096  # along any axis


class Layout(NamedTuple):
    """Step t of sequence n is row `starts[n] + t * stride` of the array seen as 2-D.

    With `step_rows`, as in PyTorch's packed form, it is row `starts[n] + step_rows[t]`.
    """

    lengths: Indices
    starts: Indices
    stride: int
    has_padding: bool
    step_rows: Indices | None = None


def _mask_hint(name: str) -> str:
    """Returns advice to append to an error, for a caller who may have passed a mask as lengths.

    The PyTorch modules, whose argument is named `lengths`, take no ragged x, so their advice
    differs.
    """
    start = "; for a boolean mask and an x that both start with (batch, steps), pass"
    if name != "lengths":
        return f"{start} x[mask] with the lengths mask.sum(1)"
    return (
        f"{start} pad_sequence(x[mask].split(mask.sum(1).tolist()), batch_first=True), which has "
        f"all its padding behind, with the lengths mask.sum(1)"
    )


def _one_level(name: str, value: ArrayLike) -> Indices:
    """Returns `value` as a flat array of integers. It may have Paddle's form, [[2, 3]]."""
    if isinstance(value, Sequence) and len(value) > 1:
        axes = 1 + any_array(name, value[0]).ndim  # Paddle's levels differ in length
        several_levels = axes > 1
    else:
        array = any_array(name, value)
        axes, several_levels = array.ndim, array.shape[:-1] not in ((), (1,))
    if several_levels:
        hint = "; pass a state by its name" if axes > 2 else _mask_hint(name)
        raise ValueError(f"{name} must have one level, like [2, 3] or [[2, 3]], got several{hint}")
    if any_array(name, value).dtype == bool:
        raise TypeError(f"{name} must hold integers, got booleans{_mask_hint(name)}")
    numbers = whole_numbers(name, value)
    if numbers.ndim == 0:
        raise TypeError(f"{name} must be a sequence, like [2, 3], got the single number {numbers}")
    return numbers.flatten()


def _measured(name: str, value: ArrayLike) -> tuple[Indices, Indices, int, int]:
    """Returns the checked lengths, their offsets, their sum and the longest length."""
    if found := plain_lengths(value):
        return found
    lengths = _one_level(name, value)
    if found := plain_lengths(lengths.astype(np.int64)):
        return found
    if lengths.min() < 0:
        raise ValueError(f"{name} must not hold negative lengths, got {lengths.min()}")
    raise ValueError(f"{name} must sum to less than 2**63, got {sum(lengths.tolist())}")


class LoD:
    """The lengths of the sequences of a ragged batch.

    A ragged batch holds the rows of its sequences one after another in one array. Any `lod`
    argument takes a plain list of lengths too, but a `LoD` is checked only once. The name, from
    PaddlePaddle, stands for "level of detail".

    Parameters
    ----------
    lengths : array_like of int, shape (batch,)
        The number of rows of each sequence, which may be zero. Paddle's nested form, such as
        `[[2, 0, 3]]`, is accepted if it has only one level.

    Notes
    -----
    A `LoD` is immutable and hashable. `len(lod)` is the number of sequences, and two are equal if
    their lengths are.

    Examples
    --------
    >>> lod = cyops.LoD([2, 0, 3])
    >>> len(lod), lod.offsets.tolist()
    (3, [0, 2, 2, 5])
    >>> cyops.LoD.from_offsets([0, 2, 2, 5]) == lod
    True
    """

    __slots__ = ("_layout", "_rows")

    def __init__(self, lengths: ArrayLike) -> None:
        self._set("lengths", lengths._layout.lengths if isinstance(lengths, LoD) else lengths)

    def _set(self, name: str, value: ArrayLike) -> LoD:
        lengths, offsets, self._rows, _ = _measured(name, value)
        lengths.flags.writeable = offsets.flags.writeable = False
        self._layout = Layout(lengths, offsets, 1, False)
        return self

    @classmethod
    def from_offsets(cls, offsets: ArrayLike) -> LoD:
        """Builds a `LoD` from the rows at which its sequences start.

        Parameters
        ----------
        offsets : array_like of int, shape (batch + 1,)
            The first row of each sequence, and then the total number of rows. The offsets must
            start at 0 and never decrease.

        Returns
        -------
        lod : LoD
            For the offsets `[0, 2, 5]`, it has the lengths `[2, 3]`.
        """
        rows = _one_level("offsets", offsets)
        if rows.size == 0 or rows[0] != 0 or (rows[1:] < rows[:-1]).any():
            raise ValueError(f"offsets must start at 0 and never decrease, got {rows}")
        return cls(np.diff(rows))

    @property
    def lengths(self) -> Indices:
        """The number of rows of each sequence, as a read-only int64 array."""
        return self._layout.lengths.view()

    @property
    def offsets(self) -> Indices:
        """The first row of each sequence and then the total, as a read-only int64 array."""
        return self._layout.starts.view()

    def __len__(self) -> int:
        return len(self._layout.lengths)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, LoD):
            return NotImplemented
        return np.array_equal(self.lengths, other.lengths)

    def __hash__(self) -> int:
        return hash(self.lengths.tobytes())

    def __repr__(self) -> str:
        return f"LoD({np.array2string(self.lengths, separator=', ')})"

    def __reduce__(self) -> tuple[type[LoD], tuple[list[int]]]:
        return LoD, (self.lengths.tolist(),)


LoDLike: TypeAlias = LoD | ArrayLike | None


@lru_cache(maxsize=16)
def _single_sequence(rows: int) -> LoD:
    return LoD([rows])


class ShapeCache(dict[tuple[Any, ...], Any]):
    """`cache[shape, *others]` is `make(shape, *others)`.

    A layout grows with its batch, so only those of small shapes are kept. For the others, making
    it anew is a small part of the call.
    """

    def __init__(self, make: Callable[..., Any]) -> None:
        self._make = make

    def __missing__(self, key: tuple[Any, ...]) -> Any:
        value = self._make(*key)
        if max(key[0]) <= _LARGEST_CACHED:
            if len(self) >= _MOST_CACHED:
                self.clear()
            self[key] = value
        return value


def _full_layout(shape: tuple[int, int], batch_first: bool) -> Layout:
    steps, batch = shape
    lengths, starts = np.full(batch, steps, np.int64), np.arange(batch, dtype=np.int64)
    if batch_first:
        return Layout(lengths, starts * steps, 1, False)
    return Layout(lengths, starts, batch, False)


_full_layouts = ShapeCache(_full_layout)


def single_steps(batch: int) -> Layout:
    """Returns the layout of `batch` sequences that have one row each."""
    return _full_layouts[(1, batch), False]


def ragged_lod(lod: LoDLike, rows: int, name: str = "lod", data: str = "x") -> LoD:
    """Returns `lod` as a LoD that sums to `rows`. Errors call it `name`, and the array `data`."""
    if lod is None:
        return _single_sequence(rows)
    lod = lod if isinstance(lod, LoD) else LoD.__new__(LoD)._set(name, lod)
    if lod._rows != rows:
        message = f"{name} must sum to the {rows} rows of {data}, got a sum of {lod._rows}"
        if len(lod) and lod.lengths[0] == 0 and lod.lengths[-1] == rows:
            message += "; for offsets use LoD.from_offsets"
        raise ValueError(message)
    return lod


def padded_layout(
    steps: int, batch: int, lod: LoDLike, batch_first: bool, name: str = "lod"
) -> Layout:
    if lod is None:
        return _full_layouts[(steps, batch), batch_first]
    lengths, _, rows, longest = _measured(name, lod.lengths if isinstance(lod, LoD) else lod)
    if len(lengths) != batch:
        hint = "; for offsets use LoD.from_offsets" if len(lengths) == batch + 1 else ""
        hint = _mask_hint(name) if (batch, len(lengths)) == (1, steps) else hint
        raise ValueError(
            f"{name} must have a length for each of the {batch} padded sequences "
            f"(batch_first={batch_first}), got {len(lengths)}{hint}"
        )
    if longest > steps:
        raise ValueError(f"{name} must not exceed the {steps} padded steps, got {longest}")
    full = _full_layouts[(steps, batch), batch_first]
    return Layout(lengths, full.starts, full.stride, rows != steps * batch)


def check_sequences(name: str, shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3):
        hint = f"; for one feature, pass {name}[:, None]" if len(shape) == 1 else ""
        raise ValueError(
            f"{name} must be ragged, (rows, features), or padded, (steps, batch, features), "
            f"got shape {shape}{hint}"
        )


def layout_of(
    shape: tuple[int, ...],
    lod: LoDLike,
    batch_first: bool = False,
    name: str = "lod",
    data: str = "x",
) -> Layout:
    """Where the sequences lie in an `x` of this shape: ragged if 2-D, padded if 3-D."""
    if batch_first is not False:
        batch_first = flag("batch_first", batch_first)
    if len(shape) == 2:
        plain = plain_lengths(lod)
        if plain and plain[2] == shape[0]:  # a LoD and a Layout's constructor would double the cost
            return _new_tuple(Layout, (plain[0], plain[1], 1, False, None))
        return ragged_lod(lod, shape[0], name, data)._layout
    check_sequences(data, shape)
    steps, batch = (shape[1], shape[0]) if batch_first else shape[:2]
    return padded_layout(steps, batch, lod, batch_first, name)
