"""Row convolution over a sequence that arrives in pieces."""

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import empty
from ._checks import Array, check_matrix, clean, compute_dtype
from ._kernels import KERNELS
from ._lod import layout_of
from ._stream import Stream
from ._threads import get_num_threads


class RowConvStream(Stream):
    """`row_conv` of one sequence, with the same bits however it is cut into pushes.

    A row needs the `context - 1` rows after it, so it comes out that many rows late. The stream
    keeps a copy of `weight`, (context, features), and casts its input to that copy's dtype: float32
    for a float32 or narrower array, otherwise float64.
    """

    __slots__ = _constants = ("_weight",)

    def __init__(self, weight: ArrayLike) -> None:
        weight = clean("weight", weight, compute_dtype(weight=weight))
        check_matrix("weight", weight, "(context, features)")
        if len(weight) == 0:
            raise ValueError(f"weight must have at least one row, got shape {weight.shape}")
        self._weight = weight.copy()
        super().__init__(np.empty((0, weight.shape[1]), weight.dtype))  # the rows that wait

    def push(self, x: ArrayLike) -> Array:
        """Takes the next (rows, features), any number, and returns the rows now complete."""
        context, features = self._weight.shape
        x = clean("x", x, self._weight.dtype)
        if x.shape == (0,):  # an empty list has no width
            x = x.reshape(0, features)
        if x.shape[1:] != (features,):
            raise ValueError(f"x must have shape (rows, {features}), got {x.shape}")
        return self._advance(self._convolve, x, context - 1)

    def flush(self) -> Array:
        """Ends the sequence and returns its remaining rows. The next push starts a new sequence."""
        return self._advance(self._convolve, self._weight[:0], 0)

    def _convolve(self, waiting: Array, x: Array, most_held: int) -> tuple[Array, Array]:
        """The results of all but the last few rows, and those rows."""
        rows = np.concatenate((waiting, x))
        held = min(most_held, len(rows))
        y = empty((len(rows) - held, rows.shape[1]), rows.dtype)
        layout = layout_of(rows.shape, None)
        KERNELS[rows.dtype].row_conv(
            rows, layout, self._weight, y, held=held, threads=get_num_threads()
        )
        return y, rows[len(y) :].copy()
