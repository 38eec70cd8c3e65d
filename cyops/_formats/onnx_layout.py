"""The inputs and attributes of ONNX's LSTM, GRU and RNN operators, in every opset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._activations import ACTIVATION_PARAMETERS
from .._checks import Array, check_shape, choice, flag, integer, real_array, warn
from .._recurrent.kinds import KINDS
from .._weights import weight_array
from .foreign import Parts, reorder_gates, single_layer

# ONNX has input, output, forget, candidate; and update, reset, candidate.
_GATE_ORDER = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_PEEPHOLE_ORDER = (0, 2, 1)

_ATTRIBUTES = {
    "hidden_size", "direction", "clip", "activations", "activation_alpha", "activation_beta",
    "layout", "output_sequence",  # these two only arrange the data
}  # fmt: skip
_OWN_ATTRIBUTES = {"LSTM": {"input_forget"}, "GRU": {"linear_before_reset"}, "RNN": set()}
_WITHOUT_DEFAULTS = ("affine", "scaledtanh")  # defaults come from operators, and these two are gone


def _parameters(attribute: str, given: Any, names: list[str], slot: int) -> dict[int, float]:
    """The alpha (slot 0) or beta (slot 1) of each activation that takes one, by its position.

    Only those activations consume a value. Some exporters write one for every activation; that
    is accepted where both readings agree.
    """
    values = real_array(attribute, [] if given is None else given).ravel().tolist()
    takers = [i for i, name in enumerate(names) if len(ACTIVATION_PARAMETERS[name]) > slot]
    ambiguous = len(values) > len(takers) and any(
        values[i : i + 1] != [value] for i, value in zip(takers, values, strict=False)
    )
    if ambiguous or any(names[i] in _WITHOUT_DEFAULTS for i in takers[len(values) :]):
        raise ValueError(
            f"{attribute} must have one value for each of {[names[i] for i in takers]}, "
            f"got {values}"
        )
    values += [ACTIVATION_PARAMETERS[names[i]][slot] for i in takers[len(values) :]]
    return dict(zip(takers, values, strict=False))


def _activations(kind: str, attributes: Mapping[str, Any], directions: int) -> list[Any]:
    given = attributes.get("activations", list(KINDS[kind].activations.values()))
    if isinstance(given, (str, bytes)):
        given = [given]
    if not np.iterable(given):
        raise TypeError(f"activations must be a list of names, got {given!r}")
    names = [choice("activations", name, ACTIVATION_PARAMETERS) for name in given]
    if kind == "RNN" and len(names) == 2 and names[0] == names[1]:
        names = names[:directions]  # the operator's default lists two for any direction
    count = len(KINDS[kind].activations)
    if len(names) not in (count, count * directions):
        raise ValueError(f"activations must list {count} for each direction, got {names}")
    alphas = _parameters("activation_alpha", attributes.get("activation_alpha"), names, 0)
    betas = _parameters("activation_beta", attributes.get("activation_beta"), names, 1)
    return [
        (name, alphas[i], betas.get(i)) if i in alphas else name for i, name in enumerate(names)
    ]


def _couple_gates(cells: list[dict[str, Array]], hidden: int, activations: list[Any]) -> None:
    """Makes the forget gate 1 - input gate, using f(-v) = 1 - f(v)."""
    for gate in activations[:: len(KINDS["LSTM"].activations)]:
        if gate != "sigmoid" and (gate[0], gate[2]) != ("hardsigmoid", 0.5):
            raise ValueError(
                f"input_forget needs Sigmoid gates, or HardSigmoid with beta 0.5, got {gate!r}"
            )
    for cell in cells:
        for array in cell.values():
            array[hidden : 2 * hidden] = -array[:hidden]


def convert(kind: str, W: Any, R: Any, B: Any, P: Any, attributes: Mapping[str, Any]) -> Parts:
    attributes = {name: value for name, value in attributes.items() if value is not None}
    unknown = sorted(attributes.keys() - _ATTRIBUTES - _OWN_ATTRIBUTES[kind])
    if unknown:
        raise ValueError(f"the attributes must be those of ONNX's {kind}, got {unknown}")
    if P is not None and kind != "LSTM":
        raise ValueError(f"P must be None for {kind}, which has no peepholes, got an array")
    direction = choice(
        "direction", attributes.get("direction", "forward"), ("forward", "reverse", "bidirectional")
    )
    directions = 2 if direction == "bidirectional" else 1

    W, R = weight_array("W", W), weight_array("R", R)
    for name, array in (("W", W), ("R", R)):
        if array.ndim != 3 or len(array) != directions or not array.size:
            raise ValueError(
                f"{name} must have shape ({directions}, gates * hidden_size, size) for direction "
                f"{direction!r}, got {array.shape}"
            )
    hidden = integer("hidden_size", attributes.get("hidden_size", R.shape[2]))
    gates, order = KINDS[kind].gates, _GATE_ORDER[kind]
    rows, axes = gates * hidden, f"directions, {gates} * hidden_size"
    check_shape("R", R, (directions, rows, hidden), f"({axes}, hidden_size)")
    check_shape("W", W, (directions, rows, W.shape[2]), f"({axes}, input_size)")
    fields = {"weight_ih": (W, order), "weight_hh": (R, order)}
    if B is not None:
        B = weight_array("B", B)
        check_shape("B", B, (directions, 2 * rows), f"(directions, {2 * gates} * hidden_size)")
        input_bias, recurrent_bias = np.split(B, 2, axis=1)
        fields |= {"bias_ih": (input_bias, order), "bias_hh": (recurrent_bias, order)}
    options = {"reverse": direction == "reverse", "clip": attributes.get("clip")}
    if P is not None:
        P = weight_array("P", P)
        check_shape("P", P, (directions, 3 * hidden), "(directions, 3 * hidden_size)")
        fields["weight_peephole"] = (P, _PEEPHOLE_ORDER)
        options["peepholes"] = True
    cells = [
        {field: reorder_gates(array[d], places) for field, (array, places) in fields.items()}
        for d in range(directions)
    ]

    activations = _activations(kind, attributes, directions)
    if flag("input_forget", attributes.get("input_forget", 0)):
        _couple_gates(cells, hidden, activations)
    if kind == "GRU":
        options["reset_after"] = flag(
            "linear_before_reset", attributes.get("linear_before_reset", 0)
        )
    if attributes.get("layout"):
        warn("a layer does not keep layout=1: leave it out, and call with batch_first=True")
    return single_layer(kind, cells, activations, **options)
