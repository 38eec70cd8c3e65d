"""The state of the global generators of Python, NumPy and PyTorch."""

import random
from typing import Any

import numpy as np
import torch


def _is_same(first: Any, second: Any) -> bool:
    """Compares two states of NumPy's generator, which are nested dicts."""
    if isinstance(first, dict):
        return all([_is_same(item, second[key]) for key, item in first.items()])
    return first.tobytes() == second.tobytes() if isinstance(first, np.ndarray) else first == second


class RandomState:
    """A copy of the state, taken when it is made."""

    def __init__(self) -> None:
        self.python, self.numpy = random.getstate(), np.random.get_state(legacy=False)
        self.torch = torch.get_rng_state()

    def is_like(self, other: "RandomState") -> bool:
        is_same = self.python == other.python and torch.equal(self.torch, other.torch)
        return is_same and _is_same(self.numpy, other.numpy)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.torch)
