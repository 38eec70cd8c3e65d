"""Reads the stored pickles on every supported NumPy."""

import pickle

import numpy as np

from support import SAVED


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        # NumPy 2 wrote them. NumPy 1.26.0 knows `numpy._core` only by its old name.
        if np.__version__.startswith("1."):
            module = module.replace("numpy._core", "numpy.core")
        return super().find_class(module, name)


def stored_pickle(name):
    with open(SAVED / f"{name}.pickle", "rb") as file:
        return _Unpickler(file).load()
