"""The arguments that all CTC calls share."""

import numpy as np
from numpy.typing import ArrayLike

from .._checks import Array, clean, compute_dtype, flag, integer, real_array, warn, whole_numbers
from .._lod import Indices, LoD, LoDLike, layout_of, ragged_lod
from .._ragged import unpad

_SAMPLE = 16  # how many rows are looked at to see whether the logits are probabilities


def checked_blank(blank: int, classes: int, of: str) -> int:
    """The blank's class. A negative one counts from the last."""
    blank = integer("blank", blank)
    if blank >= classes:
        raise ValueError(f"blank must be below the {classes} classes of {of}, got {blank}")
    if blank < -classes:
        raise ValueError(
            f"blank must be at least {-classes}, for the {classes} classes of {of}, got {blank}"
        )
    return blank + classes if blank < 0 else blank


def warn_of_probabilities(name: str, rows: Array) -> None:
    if rows.size and 0 <= rows.item(0) <= 1:
        sample = rows[:: len(rows) // _SAMPLE + 1]
        if 0 <= sample.min() <= sample.max() <= 1 and (abs(sample.sum(1) - 1) < 0.01).all():
            warn(f"{name} look like probabilities, as each row sums to 1: pass their logarithms")


def ragged_logits(logits: ArrayLike, lod: LoDLike, batch_first: bool | None) -> tuple[Array, LoD]:
    """Returns the logits as (rows, classes), without any padding, and the sequences' lengths."""
    dtype, array = compute_dtype(logits=logits), real_array("logits", logits)
    batch_first = None if batch_first is None else flag("batch_first", batch_first)
    if array.ndim == 3 and batch_first is not None:
        lod = layout_of(array.shape, lod, batch_first).lengths
        array = unpad(array, lod, batch_first=batch_first)
    if array.ndim != 2:
        raise ValueError(
            f"logits must be 2-D, (rows, classes), or 3-D with batch_first set: True for (batch, "
            f"steps, classes), or False for (steps, batch, classes); got shape {array.shape}"
        )
    array = clean("logits", array, dtype)
    warn_of_probabilities("logits", array)
    return array, ragged_lod(lod, len(array), data="logits")


def checked_labels(
    labels: ArrayLike,
    label_lod: LoDLike,
    sequences: int,
    classes: int,
    blank: int,
    name: str = "labels",
) -> tuple[Indices, LoD]:
    array = whole_numbers(name, labels)
    if array.ndim != 1:
        raise ValueError(
            f"{name} must be 1-D, one sequence's after another, as cyops.pack gives them, "
            f"got shape {array.shape}"
        )
    bad = (array.view(np.uint64) >= classes) | (array == blank)
    if bad.any():
        index = bad.argmax()
        raise ValueError(
            f"{name} must be classes from 0 to {classes - 1} other than the blank, {blank}, "
            f"got {array[index]} at index {index}"
        )
    label_lod = ragged_lod(label_lod, len(array), "label_lod", name)
    if len(label_lod) != sequences:
        raise ValueError(
            f"label_lod must have a length for each of the {sequences} sequences of lod, "
            f"got {len(label_lod)}"
        )
    return array, label_lod
