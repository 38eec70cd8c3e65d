"""Which calls take up the permission to round the factors of their products to 16 bits."""

from typing import Any

from .._kernels import FLOAT32
from .._lod import Layout
from .._quantized import dtype_name

PRECISIONS = ("int16", "float32")
# Below these, rounding costs about as much as it saves.
LEAST_UNITS = 96
LEAST_ROWS = 192


def permits_rounding(precision: Any) -> bool:
    return precision is not None and dtype_name("precision", precision, PRECISIONS) == "int16"


def gains_by_rounding(units: int, layout: Layout) -> bool:
    """Returns whether a call is large enough to run faster with its products in 16 bits.

    Padding does not count, so that padded and ragged input have the same bits.
    """
    if units < LEAST_UNITS or not FLOAT32.shorts_are_faster:
        return False
    return int(layout.lengths.sum()) >= LEAST_ROWS
