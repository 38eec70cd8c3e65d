"""Modules for inference, whose weights `quantize` has packed into a layer of cyops."""
