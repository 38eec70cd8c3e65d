"""The convolution along a sequence, whole or in pieces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._checks import Array, clean, flag
from .._dense.convolution import Windows
from .._dense.spec import DenseSpec, conv1d_spec
from .._lod import LoD, LoDLike, ShapeCache, layout_of
from .._stream import Stream
from .base import LayerT
from .dense import Backward, DenseLayer

Shape = tuple[int, ...]
# A stream's rows that wait, and where among them the next window starts: below 0 in the padding,
# and past their end within a long stride. None until the sequence has a row.
Progress = tuple[Array, int] | None


def _window_count(spec: DenseSpec, rows: int) -> int:
    """In so many rows, padding included."""
    return max(0, (rows - spec.span) // spec.stride + 1)


def _windows_of(
    shape: Shape, spec: DenseSpec, lod: LoDLike, batch_first: bool
) -> tuple[Windows, Shape, LoD | None]:
    """The windows of an x of this shape, and the result's shape and lod."""
    source = layout_of(shape, lod, batch_first)
    if shape[-1] != spec.inputs:
        raise ValueError(f"x must have {spec.inputs} channels, in its last axis, got shape {shape}")
    padding = spec.before + spec.after
    axis = int(batch_first and len(shape) == 3)
    rows = shape[axis] and _window_count(spec, shape[axis] + padding)
    if lod is not None:
        counts = (source.lengths + (padding - spec.span + spec.stride)) // spec.stride
        lod = LoD(np.maximum(counts, 0) * (source.lengths > 0))
        if len(shape) == 2:
            rows = int(lod.offsets[-1])
    shape = (*shape[:axis], rows, *shape[axis + 1 : -1], spec.outputs)
    target = layout_of(shape, lod, batch_first)
    return Windows(source, target, spec.taps, spec.stride, spec.dilation, spec.before), shape, lod


_recent_windows = ShapeCache(_windows_of)  # a model on frames repeats a few shapes


class Conv1d(DenseLayer):
    """PyTorch's Conv1d, but with the channels last, and each sequence padded at its own ends.

    `padding` is rows of zeros: a number, (before, after), "valid" or "same". A sequence that is
    empty, or too short for a window, gives no rows. `activation` is as for `Linear`.
    """

    _kind = "Conv1d"
    _sizes = ("in_channels", "out_channels", "kernel_size")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        *,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        bias: bool = True,
        activation: Any = None,
        dtype: DTypeLike = np.float32,
        rng: Any = None,
    ) -> None:
        spec = conv1d_spec(
            in_channels, out_channels, kernel_size, stride=stride, padding=padding,
            dilation=dilation, bias=bias, activation=activation, dtype=dtype,
        )  # fmt: skip
        self._start(spec, None, rng)

    @classmethod
    def from_torch(
        cls: type[LayerT],
        state_dict: Mapping[str, Any],
        *,
        prefix: str = "",
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        activation: Any = None,
    ) -> LayerT:
        """From the entries under `prefix` of a PyTorch state dict, which tells no other option."""
        from .._formats.torch_dense import convert

        axes = ("out_channels", "in_channels", "kernel_size")
        config, weights = convert(state_dict, prefix, axes)
        config |= {"stride": stride, "padding": padding, "dilation": dilation}
        return cls._from_weights(config | {"activation": activation}, weights)

    def __call__(
        self, x: ArrayLike, lod: LoDLike = None, *, batch_first: bool = False
    ) -> tuple[Array, LoD | None]:
        """The output, in the form of `x`, and its lod, which is None if `lod` was."""
        x, (windows, shape, lod) = self._windowed(x, lod, batch_first)
        return self._convolution.forward(x, windows, shape), lod

    def vjp(
        self, x: ArrayLike, lod: LoDLike = None, *, batch_first: bool = False
    ) -> tuple[Array, LoD | None, Backward]:
        """As a call, and also `backward(grad_y)`, which gives the gradients.

        `backward` holds its own copy of all that it needs, and may be called more than once.
        """
        x, (windows, shape, lod) = self._windowed(x, lod, batch_first)
        y, backward = self._vjp(x, windows, shape)
        return y, lod, backward

    def stream(self) -> Conv1dStream:
        """For one sequence that arrives in pieces."""
        return Conv1dStream(self)

    def _windowed(
        self, x: ArrayLike, lod: LoDLike, batch_first: bool
    ) -> tuple[Array, tuple[Windows, Shape, LoD | None]]:
        spec = self._spec
        x = clean("x", x, spec.dtype)
        if lod is None:
            return x, _recent_windows[x.shape, spec, None, flag("batch_first", batch_first)]
        return x, _windows_of(x.shape, spec, lod, batch_first)


class Conv1dStream(Stream):
    """`layer` on one sequence, with the same bits however it is cut into pushes.

    A row comes out as soon as its window is whole. The stream keeps the weights that the layer has
    now.
    """

    __slots__ = _constants = ("_layer",)

    def __init__(self, layer: Conv1d) -> None:
        if not isinstance(layer, Conv1d):
            raise TypeError(f"layer must be a Conv1d, got {type(layer).__name__}")
        self._layer = Conv1d.__new__(Conv1d)
        self._layer._spec, self._layer._convolution = layer._spec, layer._convolution
        super().__init__(None)

    def push(self, x: ArrayLike) -> Array:
        """Takes the next (rows, channels), any number, and returns the rows now complete."""
        spec = self._layer._spec
        x = clean("x", x, spec.dtype)
        if x.shape == (0,):  # an empty list has no width
            x = x.reshape(0, spec.inputs)
        if x.shape[1:] != (spec.inputs,):
            raise ValueError(f"x must have shape (rows, {spec.inputs}), got {x.shape}")
        return self._advance(self._convolve, x, False)

    def flush(self) -> Array:
        """Ends the sequence and returns its remaining rows. The next push starts a new sequence."""
        spec = self._layer._spec
        return self._advance(self._convolve, np.empty((0, spec.inputs), spec.dtype), True)

    def _convolve(self, progress: Progress, x: Array, ends: bool) -> tuple[Array, Progress]:
        spec = self._layer._spec
        if not (progress or len(x)):
            return np.empty((0, spec.outputs), spec.dtype), None
        waiting, start = progress or (x[:0], -spec.before)
        rows = np.concatenate((waiting, x))
        count = _window_count(spec, len(rows) - start + spec.after * ends)
        shape = (count, spec.outputs)
        source, target = layout_of(rows.shape, None), layout_of(shape, None)
        windows = Windows(source, target, spec.taps, spec.stride, spec.dilation, -start)
        y = self._layer._convolution.forward(rows, windows, shape)
        start += count * spec.stride
        done = min(max(start, 0), len(rows))
        return y, None if ends else (rows[done:].copy(), start - done)
