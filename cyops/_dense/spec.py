"""The options of Linear and Conv1d: checked, normalised, and turned into weight shapes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .._activations import Activation, checked_activation, plain_activation
from .._checks import choice, flag, float_dtype, integer
from .._quantized import checked_quantisation

_MOST_ROWS = 2**31 - 1  # in a kernel, stride, dilation or padding, so that products fit 64 bits


class DenseSpec(NamedTuple):
    """The checked options of a Linear or a Conv1d. A Linear is a convolution with one tap."""

    kind: str  # a key of DENSE_KINDS
    inputs: int
    outputs: int
    bias: bool
    activation: Activation | None
    dtype: np.dtype
    weight_dtype: str | None = None  # "int8" or "int16" if quantised
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # rows of zeros at each end of a sequence
    after: int = 0

    @property
    def fan_in(self) -> int:
        return self.inputs * self.taps

    @property
    def span(self) -> int:
        """The rows from a window's first tap to its last."""
        return (self.taps - 1) * self.dilation + 1

    def config(self) -> dict[str, Any]:
        """The constructor's arguments, in types that JSON can hold."""
        config: dict[str, Any] = {"in_features": self.inputs, "out_features": self.outputs}
        if self.kind == "Conv1d":
            config = {
                "in_channels": self.inputs,
                "out_channels": self.outputs,
                "kernel_size": self.taps,
                "stride": self.stride,
                "padding": self.before if self.before == self.after else (self.before, self.after),
                "dilation": self.dilation,
            }
        activation = self.activation and plain_activation(self.activation)
        config |= {"bias": self.bias, "activation": activation, "dtype": self.dtype.name}
        if self.weight_dtype:
            config["weight_dtype"] = self.weight_dtype
        return config

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each weight, under its key in `state_dict`."""
        taps = (self.taps,) if self.kind == "Conv1d" else ()
        shapes: dict[str, tuple[int, ...]] = {"weight": (self.outputs, self.inputs, *taps)}
        if self.bias:
            shapes["bias"] = (self.outputs,)
        return shapes

    def integer_dtypes(self) -> dict[str, str]:
        return {"weight": self.weight_dtype} if self.weight_dtype else {}

    def weight_count(self) -> int:
        return self.outputs * (self.fan_in + self.bias)


def _shared_options(
    bias: bool, activation: Any, dtype: DTypeLike
) -> tuple[bool, Activation | None, np.dtype]:
    activation = None if activation is None else checked_activation("activation", activation)
    return flag("bias", bias), activation, float_dtype("dtype", dtype)


def linear_spec(
    in_features: int,
    out_features: int,
    *,
    bias: bool = True,
    activation: Any = None,
    dtype: DTypeLike = np.float32,
    weight_dtype: DTypeLike | None = None,
) -> DenseSpec:
    spec = DenseSpec(
        "Linear",
        integer("in_features", in_features, minimum=1),
        integer("out_features", out_features, minimum=1),
        *_shared_options(bias, activation, dtype),
    )
    return spec._replace(weight_dtype=checked_quantisation(weight_dtype, None, spec.dtype)[0])


def _rows(name: str, value: Any, minimum: int) -> int:
    """Returns a checked count of rows. It may come in a tuple of one, as in PyTorch's modules."""
    if isinstance(value, (tuple, list)) and len(value) == 1:
        (value,) = value
    rows = integer(name, value, minimum)
    if rows > _MOST_ROWS:
        raise ValueError(f"{name} must be at most {_MOST_ROWS}, got {rows}")
    return rows


def _padding(value: Any, spec: DenseSpec) -> tuple[int, int]:
    if isinstance(value, str):
        if choice("padding", value, ("valid", "same")) == "valid":
            return 0, 0
        if spec.stride > 1:  # as in PyTorch; elsewhere the padding would depend on the length
            raise ValueError(f"padding must be in rows for a stride of {spec.stride}, got 'same'")
        value = ((spec.span - 1) // 2, spec.span // 2)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, (tuple, list)) or len(value) == 1:
        return (_rows("padding", value, 0),) * 2
    if len(value) != 2:
        raise ValueError(f"padding must be a number or (before, after), got {value!r}")
    return _rows("padding[0]", value[0], 0), _rows("padding[1]", value[1], 0)


def conv1d_spec(
    in_channels: int,
    out_channels: int,
    kernel_size: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    bias: bool = True,
    activation: Any = None,
    dtype: DTypeLike = np.float32,
) -> DenseSpec:
    spec = DenseSpec(
        "Conv1d",
        integer("in_channels", in_channels, minimum=1),
        integer("out_channels", out_channels, minimum=1),
        *_shared_options(bias, activation, dtype),
        taps=_rows("kernel_size", kernel_size, 1),
        stride=_rows("stride", stride, 1),
        dilation=_rows("dilation", dilation, 1),
    )
    before, after = _padding(padding, spec)
    return spec._replace(before=before, after=after)


DENSE_KINDS: dict[str, Callable[..., DenseSpec]] = {"Linear": linear_spec, "Conv1d": conv1d_spec}
