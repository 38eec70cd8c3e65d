"""The inputs of com.microsoft.DynamicQuantizeLSTM, which ONNX Runtime's quantize_dynamic writes.

It is ONNX's LSTM with W and R transposed and in bytes: a weight is scale * (byte - zero_point).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._checks import Array
from .._quantized import check_finite, requantize
from .._recurrent.spec import make_spec
from .._weights import weight_array
from .foreign import Parts
from .onnx_layout import convert

SCALING_ROLES = ("W_scale", "W_zero_point", "R_scale", "R_zero_point")


def _steps_and_scales(role: str, arrays: Mapping[str, Array]) -> tuple[Array, Array]:
    """Returns the whole numbers of W or R and their scales, both shaped as in ONNX's LSTM."""
    values, scale, zero = (arrays[role + part] for part in ("", "_scale", "_zero_point"))
    if values.dtype not in (np.int8, np.uint8) or values.ndim != 3:
        raise ValueError(
            f"{role} must be int8 or uint8 of shape (directions, size, 4 * hidden_size), "
            f"got {values.dtype} {values.shape}"
        )
    if zero.dtype != values.dtype:
        raise ValueError(f"{role}_zero_point must be {values.dtype} as {role} is, got {zero.dtype}")
    shapes = values.shape[:1], values.shape[::2]  # per tensor, or per channel

    def by_row(name: str, array: Array) -> Array:
        if array.shape not in shapes:
            raise ValueError(
                f"{name} must have shape {shapes[0]} or {shapes[1]}, got {array.shape}"
            )
        return np.atleast_2d(array.T).T[..., None].astype(np.float32)

    scale = by_row(f"{role}_scale", weight_array(f"{role}_scale", scale))
    check_finite(f"{role}_scale", scale)
    steps = (values.swapaxes(1, 2) - by_row(f"{role}_zero_point", zero)) * np.sign(scale)
    return steps, np.broadcast_to(np.abs(scale), steps.shape)


def convert_quantized(arrays: Mapping[str, Array], attributes: Mapping[str, Any]) -> Parts:
    """Returns the parts of an int8 LSTM. `arrays` are the node's constants, by their roles."""
    if missing := [role for role in ("W", "R", *SCALING_ROLES) if role not in arrays]:
        raise ValueError(f"it must have W, R and their scales and zero points, got no {missing[0]}")
    if unknown := sorted(attributes.keys() & {"layout", "output_sequence"}):
        raise ValueError(f"the attributes must be those of DynamicQuantizeLSTM, got {unknown}")
    (W, w_scales), (R, r_scales) = (_steps_and_scales(role, arrays) for role in "WR")
    config, weights = convert("LSTM", W, R, arrays.get("B"), arrays.get("P"), attributes)
    # The scales follow their rows, into our order of gates and to a coupled forget gate.
    scales = convert("LSTM", w_scales, r_scales, None, None, attributes).weights
    config |= {"dtype": "float32", "weight_dtype": "int8"}
    matrices: dict[str, Any] = {
        name: requantize(name, weights[name], np.abs(scales[name][:, 0]), dtype)
        for name, dtype in make_spec("LSTM", **config).integer_dtypes().items()
    }
    return Parts(config, weights | matrices)
