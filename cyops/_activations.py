"""The activations that any layer takes, checked."""

import math
from typing import Any

from ._checks import choice, number

Activation = tuple[str, float, float]  # name, alpha, beta
IDENTITY: Activation = ("identity", 0.0, 0.0)

# The default alpha and beta of each activation, as many as it takes.
ACTIVATION_PARAMETERS: dict[str, tuple[float, ...]] = {
    "sigmoid": (),
    "tanh": (),
    "relu": (),
    "identity": (),
    "softsign": (),
    "softplus": (),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "elu": (1.0,),
    "affine": (1.0, 0.0),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
}


def checked_activation(argument: str, value: Any) -> Activation:
    if not isinstance(value, (tuple, list)):
        value = (value,)
    if not 1 <= len(value) <= 3:
        raise ValueError(f"{argument} must be a name or (name, alpha, beta), got {value!r}")
    name = choice(argument, value[0], ACTIVATION_PARAMETERS)
    parameters = [0.0, 0.0]
    for index, default in enumerate(ACTIVATION_PARAMETERS[name]):
        given = value[1 + index] if 1 + index < len(value) else None
        parameters[index] = default if given is None else number(f"{argument}[{1 + index}]", given)
    if not all(map(math.isfinite, parameters)):
        raise ValueError(f"{argument} must have a finite alpha and beta, got {value!r}")
    return name, parameters[0], parameters[1]


def plain_activation(activation: Activation) -> str | Activation:
    """Returns an activation as `config` shows it: its name alone, unless it has parameters."""
    return activation if ACTIVATION_PARAMETERS[activation[0]] else activation[0]
