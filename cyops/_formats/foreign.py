"""What the importers share. Each turns a foreign layout into a layer's options and weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._checks import Array, compute_dtype
from .._recurrent.kinds import KINDS, NONLINEARITIES


class Parts(NamedTuple):
    """The constructor's arguments, and the weights in PyTorch's names and gate order."""

    config: dict[str, Any]
    weights: dict[str, Array]


def reorder_gates(array: Array, order: Sequence[int]) -> Array:
    """Splits the first axis into a part for each gate, and returns the parts in this `order`."""
    return array.reshape(len(order), -1)[list(order)].reshape(array.shape)


def _activation_options(kind: str, activations: list[Any]) -> dict[str, Any]:
    """The plainest way to ask for these activations, which may list two directions."""
    defaults = list(KINDS[kind].activations.values())
    if activations[: len(defaults)] == activations[len(defaults) :]:
        activations = activations[: len(defaults)]
    if activations == defaults:
        return {}
    if len(activations) == 1 and activations[0] in NONLINEARITIES:
        return {"nonlinearity": activations[0]}
    return {"activations": activations}


def single_layer(
    kind: str, cells: Sequence[Mapping[str, Array]], activations: list[Any], **options: Any
) -> Parts:
    """One layer from the weights of each direction, keyed by the fields of `CellWeights`."""
    weights = {
        field + suffix: array
        for cell, suffix in zip(cells, ("_l0", "_l0_reverse"), strict=False)
        for field, array in cell.items()
    }
    config = {
        "input_size": cells[0]["weight_ih"].shape[1],
        "hidden_size": cells[0]["weight_hh"].shape[1],
        "bidirectional": len(cells) == 2,
        "bias": "bias_ih" in cells[0],
        "dtype": compute_dtype(**weights),
    }
    return Parts(config | _activation_options(kind, activations) | options, weights)
