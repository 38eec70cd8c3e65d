"""The optimiser that the NumPy examples share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Weights = dict[str, Array]


class Adam:
    """Adam on a dict of arrays, with a rate that falls linearly to zero over `steps`."""

    def __init__(self, weights: Weights, rate: float, steps: int) -> None:
        self.weights, self.rate, self.steps = weights, rate, steps
        self.means = {name: np.zeros_like(weight) for name, weight in weights.items()}
        self.squares = {name: np.zeros_like(weight) for name, weight in weights.items()}
        self.taken = 0

    def step(self, gradients: Weights) -> None:
        """Updates the weights in place."""
        rate = self.rate * (1 - self.taken / self.steps)
        self.taken += 1
        mean_scale, square_scale = 1 / (1 - 0.9**self.taken), 1 / (1 - 0.999**self.taken)
        for name, weight in self.weights.items():
            gradient, mean, square = gradients[name], self.means[name], self.squares[name]
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            weight -= rate * mean_scale * mean / (np.sqrt(square_scale * square) + 1e-8)
