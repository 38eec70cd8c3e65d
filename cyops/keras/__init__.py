"""Keras 3's LSTM, GRU and SimpleRNN on cyops, on the JAX, TensorFlow and PyTorch backends."""

from ._convert import convert, revert

__all__ = ["convert", "revert"]
