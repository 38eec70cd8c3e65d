"""The one table of the kinds of layer, and how the kernels are told a cell's maths."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._activations import Activation
from .._checks import Array

SIGMOID: Activation = ("sigmoid", 0.0, 0.0)
TANH: Activation = ("tanh", 0.0, 0.0)
NONLINEARITIES = ("tanh", "relu", "identity")  # of an Elman cell


class Kind(NamedTuple):
    cell: str  # the kernels' name for it
    gates: int  # the candidate counts as one
    activations: Mapping[str, str]  # the default for each role that it has, in the user's order
    options: Mapping[str, Any]  # those that only this kind takes, with their defaults
    has_cell_state: bool = False


KINDS = {
    "LSTM": Kind(
        cell="lstm",
        gates=4,
        activations={"gate": "sigmoid", "candidate": "tanh", "output": "tanh"},
        options={"proj_size": 0, "peepholes": False},
        has_cell_state=True,
    ),
    "GRU": Kind(
        cell="gru",
        gates=3,
        activations={"gate": "sigmoid", "candidate": "tanh"},
        options={"reset_after": True},
    ),
    "RNN": Kind(
        cell="elman", gates=1, activations={"candidate": "tanh"}, options={"nonlinearity": "tanh"}
    ),
}


class Formula(NamedTuple):
    """The maths of one direction."""

    cell: str  # a `Kind.cell`
    # Where the weights have the input, forget, candidate and output gates of an LSTM, or the
    # reset, update and candidate gates of a GRU.
    gate_order: tuple[int, ...]
    gate: Activation = SIGMOID
    candidate: Activation = TANH
    output: Activation = TANH  # an LSTM applies it to the cell state
    clip: float = math.inf  # bounds the inputs of the gates and the candidate
    reverse: bool = False
    reset_after: bool = True  # a GRU's reset gate acts after the recurrent product
    update_keeps_state: bool = True  # its update gate weighs the old state, not the candidate


class CellWeights(NamedTuple):
    """One direction of one layer, or its gradient, in PyTorch's shapes. Both biases or neither.

    A matrix is an array or, in a layer for inference, a `Quantized`.
    """

    weight_ih: Any
    weight_hh: Any
    bias_ih: Array | None = None
    bias_hh: Array | None = None
    weight_hr: Any = None
    weight_peephole: Array | None = None
