"""Keras 3's LSTM, GRU and SimpleRNN on cyops, on the JAX, TensorFlow and PyTorch backends."""

# This comes first. Under `cyops.enable`, importing keras also imports modules of this package,
# and none of them may be half imported at that point.
import keras as _keras  # noqa: F401

from ._convert import convert, revert

__all__ = ["convert", "revert"]
