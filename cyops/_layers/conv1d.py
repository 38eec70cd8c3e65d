"""The convolution along a sequence, whole or in chunks."""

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
# A stream's progress is the input rows that it still needs, and the index among them at which the
# next window starts. That index is negative if the window starts in the padding, and is past the
# last row if a long stride skips rows. The progress is None until the sequence has a row.
Progress = tuple[Array, int] | None


def _window_count(spec: DenseSpec, rows: int) -> int:
    """Returns how many windows fit in `rows` rows, which include the padding."""
    return max(0, (rows - spec.span) // spec.stride + 1)


def _windows_of(
    shape: Shape, spec: DenseSpec, lod: LoDLike, batch_first: bool
) -> tuple[Windows, Shape, LoD | None]:
    """Returns the windows of an x of this shape, and the result's shape and lod."""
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
    """A convolution along the steps of each sequence.

    It computes what `torch.nn.Conv1d` does, but the channels are the last axis, and each sequence
    of a batch is padded at its own ends. Any number of threads can share one layer.

    Parameters
    ----------
    in_channels, out_channels : int
        The sizes of the last axis of the input and of the output.
    kernel_size : int
        The number of input rows that each output row sees. Those rows are its window.
    stride : int, default 1
        The distance in rows from one window to the next.
    padding : int, pair of int, "valid" or "same", default 0
        The rows of zeros to add at each end of a sequence: one number for both ends, or
        `(before, after)`. "valid" adds none. "same" keeps the length, and needs a stride of 1. A
        causal layer has `(dilation * (kernel_size - 1), 0)`.
    dilation : int, default 1
        The distance between the rows of one window.
    bias : bool, default True
        Whether the layer adds a bias.
    activation : str or tuple, optional
        As in `Linear`.
    dtype : dtype, default np.float32
        The type of the weights and the results: float32 or float64.
    rng : int or numpy.random.Generator, optional
        The seed or generator for the weights, which start uniform within
        `±1 / sqrt(in_channels * kernel_size)`.

    Notes
    -----
    The weights are `weight`, of shape `(out_channels, in_channels, kernel_size)`, and `bias`, of
    shape `(out_channels,)`.

    A sequence of n rows gives
    `(n + before + after - dilation * (kernel_size - 1) - 1) // stride + 1` rows. It gives none if
    it is empty, or too short for one window even with its padding.

    `kernel_size`, `stride`, `padding` and `dilation` must be below 2³¹. Each may also be a tuple of
    one number, which is how PyTorch's modules hold them.

    Besides its output, a call needs memory for up to 96 windows for each thread, however long the
    input is.

    Examples
    --------
    >>> conv = cyops.Conv1d(4, 8, 3, stride=2, padding=1)
    >>> y, lod = conv(np.ones((10, 4)), [6, 4])
    >>> y.shape, lod
    ((5, 8), LoD([3, 2]))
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
        """Builds a layer from the weights of a `torch.nn.Conv1d` that has no groups.

        Parameters
        ----------
        state_dict, prefix : mapping, str
            As in `Linear.from_torch`.
        stride, padding, dilation : int or tuple
            As in `Conv1d`. A state dict does not hold these, so pass the module's own values.
        activation : str or tuple, optional
            As in `Linear`.

        Returns
        -------
        layer : Conv1d
            A float64 layer if any weight is float64, and otherwise a float32 layer.

        Notes
        -----
        A state dict does not show the module's `padding_mode` either, and this layer pads only with
        zeros. For PyTorch's "reflect", "replicate" or "circular", import with `padding=0`, and pad
        each sequence with `np.pad`. Its matching modes are "reflect", "edge" and "wrap".
        """
        from .._formats.torch_dense import convert

        axes = ("out_channels", "in_channels", "kernel_size")
        config, weights = convert(state_dict, prefix, axes)
        config |= {"stride": stride, "padding": padding, "dilation": dilation}
        return cls._from_weights(config | {"activation": activation}, weights)

    def __call__(
        self, x: ArrayLike, lod: LoDLike = None, *, batch_first: bool = False
    ) -> tuple[Array, LoD | None]:
        """Convolves each sequence of a batch.

        Parameters
        ----------
        x : array_like
            A ragged batch, `(rows, in_channels)`, or a padded one, `(steps, batch, in_channels)`.
            It is cast to the layer's dtype.
        lod : LoD or array_like of int, optional
            The length of each sequence. Without it, a 2-D `x` is one sequence, and a 3-D `x` has no
            padding.
        batch_first : bool, default False
            Whether a 3-D `x` is `(batch, steps, in_channels)`.

        Returns
        -------
        y : ndarray
            The output, with `out_channels` in its last axis. It is ragged or padded as `x` is, and
            is zero in the padding.
        lod : LoD or None
            The lengths of the output's sequences, or None if no `lod` was given.
        """
        x, (windows, shape, lod) = self._windowed(x, lod, batch_first)
        return self._convolution.forward(x, windows, shape), lod

    def vjp(
        self, x: ArrayLike, lod: LoDLike = None, *, batch_first: bool = False
    ) -> tuple[Array, LoD | None, Backward]:
        """Runs the layer, and also returns a function that computes its gradients.

        Parameters
        ----------
        x, lod, batch_first : array_like, LoD, bool
            As in a call of the layer.

        Returns
        -------
        y : ndarray
            The output.
        lod : LoD or None
            The lengths of the output's sequences, or None if no `lod` was given.
        backward : callable
            As in `Linear.vjp`.
        """
        x, (windows, shape, lod) = self._windowed(x, lod, batch_first)
        y, backward = self._vjp(x, windows, shape)
        return y, lod, backward

    def stream(self) -> Conv1dStream:
        """Returns a `Conv1dStream`, which runs the layer on a sequence that arrives in chunks."""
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
    """Runs a `Conv1d` on one sequence that arrives in chunks.

    The outputs of all pushes and the final flush, joined together, have the same bits as one call
    of the layer on the whole sequence. `layer.stream()` also makes such a stream.

    Parameters
    ----------
    layer : Conv1d
        The layer to run. The stream keeps the weights that the layer has now, even if the layer
        loads others later.

    Examples
    --------
    >>> stream = cyops.Conv1dStream(cyops.Conv1d(4, 8, 3, padding=1))
    >>> stream.push(np.ones((5, 4))).shape  # the last row waits for its neighbour
    (4, 8)
    >>> stream.flush().shape
    (1, 8)
    """

    __slots__ = _constants = ("_layer",)

    def __init__(self, layer: Conv1d) -> None:
        if not isinstance(layer, Conv1d):
            raise TypeError(f"layer must be a Conv1d, got {type(layer).__name__}")
        self._layer = Conv1d.__new__(Conv1d)
        self._layer._spec, self._layer._convolution = layer._spec, layer._convolution
        super().__init__(None)

    def push(self, x: ArrayLike) -> Array:
        """Takes the next rows of the sequence, and returns the output that is ready.

        Parameters
        ----------
        x : array_like, shape (rows, in_channels)
            Any number of rows, or none.

        Returns
        -------
        y : ndarray, shape (ready, out_channels)
            One row for each window that `x` has completed.
        """
        spec = self._layer._spec
        x = clean("x", x, spec.dtype)
        if x.shape == (0,):  # an empty list has no width
            x = x.reshape(0, spec.inputs)
        if x.shape[1:] != (spec.inputs,):
            raise ValueError(f"x must have shape (rows, {spec.inputs}), got {x.shape}")
        return self._advance(self._convolve, x, False)

    def flush(self) -> Array:
        """Ends the sequence, so that the next push starts a new one.

        Returns
        -------
        y : ndarray, shape (remaining, out_channels)
            The output rows whose windows reach into the padding after the sequence.
        """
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
