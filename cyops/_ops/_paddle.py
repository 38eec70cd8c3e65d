"""The arguments that Paddle's two fused operators share."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._activations import Activation
from .._arrays import new_state
from .._checks import Array, check_matrix, choice, clean, flag, shaped
from .._lod import Layout, LoDLike, layout_of


def activation(name: str, value: Any) -> Activation:
    return choice(name, value, ("sigmoid", "tanh", "relu", "identity")), 0.0, 0.0


def check_hints(**hints: Any) -> None:
    """Checks Paddle's choices of kernel. They never change a result, so they are not used."""
    for name, value in hints.items():
        if value is not None:
            flag(name, value)


def fused_inputs(
    x: ArrayLike,
    lod: LoDLike,
    weight_x: ArrayLike,
    weight_h: ArrayLike,
    gates: int,
    dtype: np.dtype,
) -> tuple[Array, Layout, Array, Array]:
    x = clean("x", x, dtype)
    check_matrix("x", x, "(rows, features)")
    layout = layout_of(x.shape, lod)
    weight_h = clean("weight_h", weight_h, dtype)
    if weight_h.ndim != 2 or weight_h.shape[1] != gates * len(weight_h) or not weight_h.size:
        raise ValueError(
            f"weight_h must have shape (hidden, {gates} * hidden) with hidden >= 1, "
            f"got {weight_h.shape}"
        )
    shape = (x.shape[1], weight_h.shape[1])
    weight_x = shaped("weight_x", weight_x, dtype, shape, f"(features of x, {gates} * hidden)")
    return x, layout, weight_x, weight_h


def bias_row(bias: Array, widths: tuple[int, ...], meaning: str) -> Array:
    """Checks that a bias is flat or (1, width), as in Paddle, and returns it flat."""
    if bias.shape[:-1] not in ((), (1,)) or bias.size not in widths:
        shapes = " or ".join(str((1, width)) for width in widths)
        raise ValueError(f"bias must have shape {shapes}, {meaning}, got {bias.shape}")
    return bias.reshape(-1)


def initial_state(name: str, value: ArrayLike | None, layout: Layout, weight_h: Array) -> Array:
    """Returns a new state of (1, sequences, hidden), which the stack may update in place."""
    shape = (len(layout.lengths), len(weight_h))
    return new_state(name, value, weight_h.dtype, shape, "(sequences, hidden)")[None]
