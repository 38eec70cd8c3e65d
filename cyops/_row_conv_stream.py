"""Row convolution over a sequence that arrives in chunks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import empty
from ._checks import Array, check_matrix, clean, compute_dtype
from ._kernels import kernels_for
from ._lod import layout_of
from ._ops.row_conv import checked_past
from ._stream import Stream
from ._threads import get_num_threads


class RowConvStream(Stream):
    """Runs `row_conv` on one sequence that arrives in chunks.

    The results have the same bits however the sequence is split. A row needs the
    `context - 1 - past` rows after it, so its result comes out that many rows late.

    Parameters
    ----------
    weight : array_like
        The filters, `(context, features)`. The stream keeps a copy, and computes in that copy's
        dtype: float32 for a floating array of 32 bits or fewer, and otherwise float64.
    past : int, default 0
        As in `row_conv`.

    Examples
    --------
    >>> stream = cyops.RowConvStream([[1], [10]])
    >>> stream.push([[1], [2]]).tolist()
    [[21.0]]
    >>> stream.flush().tolist()
    [[2.0]]
    """

    __slots__ = _constants = ("_past", "_weight")

    def __init__(self, weight: ArrayLike, *, past: int = 0) -> None:
        weight = clean("weight", weight, compute_dtype(weight=weight))
        check_matrix("weight", weight, "(context, features)")
        if len(weight) == 0:
            raise ValueError(f"weight must have at least one row, got shape {weight.shape}")
        self._weight, self._past = weight.copy(), checked_past(past, len(weight))
        super().__init__(np.empty((0, weight.shape[1]), weight.dtype))  # the last context - 1 rows

    def push(self, x: ArrayLike) -> Array:
        """Takes the next chunk of the sequence, and returns the results that are now complete.

        Parameters
        ----------
        x : array_like
            The next rows, `(rows, features)`. There may be any number of them, or none.

        Returns
        -------
        y : ndarray
            The next rows of the result, `(complete rows, features)`.
        """
        features = self._weight.shape[1]
        x = clean("x", x, self._weight.dtype)
        if x.shape == (0,):  # an empty list has no width
            x = x.reshape(0, features)
        if x.shape[1:] != (features,):
            raise ValueError(f"x must have shape (rows, {features}), got {x.shape}")
        return self._advance(self._convolve, x, False)

    def flush(self) -> Array:
        """Ends the sequence. The next push starts a new one.

        Returns
        -------
        y : ndarray
            The remaining rows of the result, `(remaining rows, features)`.
        """
        return self._advance(self._convolve, self._weight[:0], True)

    def __setstate__(self, state: Any) -> None:
        self._past = 0  # which earlier releases did not pickle
        super().__setstate__(state)

    def _convolve(self, kept: Array, x: Array, is_last: bool) -> tuple[Array, Array]:
        """The results that are new and complete, and the rows that later ones need."""
        rows, context = np.concatenate((kept, x)), len(self._weight)
        delay = context - 1 - self._past
        held = 0 if is_last else min(delay, len(rows))
        y = empty((len(rows) - held, rows.shape[1]), rows.dtype)
        layout = layout_of(rows.shape, None)
        kernels_for(rows.dtype, rows.shape[1]).row_conv(
            rows, layout, self._weight, y, past=self._past, held=held, threads=get_num_threads()
        )
        needed = 0 if is_last else min(context - 1, len(rows))
        return y[max(0, len(kept) - delay) :], rows[len(rows) - needed :].copy()
