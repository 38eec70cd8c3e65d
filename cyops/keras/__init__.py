"""Keras 3's LSTM, GRU and SimpleRNN on cyops, on the JAX, TensorFlow and PyTorch backends."""

# Under `cyops.enable` this import ends by importing our modules, so none may be under way.
import keras as _keras  # noqa: F401

from ._convert import convert, revert

__all__ = ["convert", "revert"]
