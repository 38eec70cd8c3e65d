"""Modules of other libraries that `convert` and `enable` run on the kernels."""
