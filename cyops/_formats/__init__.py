"""Saved files, and the weights of PyTorch, ONNX and Keras. Nothing here knows a layer class."""
