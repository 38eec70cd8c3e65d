"""`get_weights()` and `get_config()` of the recurrent layers of Keras 2 and 3."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._checks import Array, check_matrix, check_shape, choice, flag, integer, warn
from .._recurrent.kinds import KINDS, Formula
from .._recurrent.spec import make_spec
from .._weights import weight_array
from .foreign import Parts, reorder_gates, single_layer

_CLASS_NAMES = {"LSTM": "LSTM", "GRU": "GRU", "RNN": "SimpleRNN"}
_GATE_ORDER = {"LSTM": (0, 1, 2, 3), "GRU": (1, 0, 2), "RNN": (0,)}  # its GRU has update first

_PACKAGES = ("keras", "tf_keras", "tensorflow")

_OPTIONS = {"units", "use_bias", "activation", "go_backwards", "time_major"}
_OWN_OPTIONS = {
    "LSTM": {"recurrent_activation"},
    "GRU": {"recurrent_activation", "reset_after"},
    "RNN": set(),
}
# What only arranges the data, picks a kernel or acts in training.
_IGNORED = {
    "name", "trainable", "dtype", "autocast", "return_sequences", "return_state", "stateful",
    "zero_output_for_mask", "batch_input_shape", "input_shape", "input_dim",
    "input_length", "unroll", "implementation", "use_cudnn", "enable_caching_device", "dropout",
    "recurrent_dropout", "seed", "unit_forget_bias",
}  # fmt: skip
_IGNORED_ENDINGS = ("_initializer", "_regularizer", "_constraint")

_ACTIVATIONS: dict[str, Any] = {
    "sigmoid": "sigmoid",
    "tanh": "tanh",
    "relu": "relu",
    "linear": "identity",
    "softsign": "softsign",
    "softplus": "softplus",
    "elu": ("elu", 1.0),
    "leaky_relu": ("leakyrelu", 0.2),
    "sparse_sigmoid": ("hardsigmoid", 0.5, 0.5),
}
_HARD_SIGMOID_SLOPES = {"2": 0.2, "3": 1 / 6}  # by the major version
ACTIVATION_NAMES = (*_ACTIVATIONS, "hard_sigmoid")


def _major_version(version: int | str | None) -> str | None:
    major = None if version is None else str(version).partition(".")[0]
    if major is not None and major not in _HARD_SIGMOID_SLOPES:
        raise ValueError(f"keras_version must be 2 or 3, got {version!r}")
    return major


def _activation(option: str, value: Any, version: str | None) -> Any:
    if isinstance(value, Mapping):
        raise ValueError(f"{option} must be a built-in function's name, got the object {value}")
    name = choice(option, "linear" if value is None else value, ACTIVATION_NAMES)
    if name != "hard_sigmoid":
        return _ACTIVATIONS[name]
    if version is None:
        raise ValueError(
            f"keras_version must be 2 or 3, as {option} is hard_sigmoid: that is 0.2x + 0.5 in "
            "Keras 2 and x/6 + 0.5 in Keras 3"
        )
    return ("hardsigmoid", _HARD_SIGMOID_SLOPES[version], 0.5)


def _activations(kind: str, config: Mapping[str, Any], version: str | None) -> list[Any]:
    main = _activation("activation", config.get("activation", "tanh"), version)
    if kind == "RNN":
        return [main]
    option = "recurrent_activation"
    gate = _activation(option, config.get(option, "sigmoid"), version)
    return [gate, main, main] if kind == "LSTM" else [gate, main]


def formula(kind: str, config: Mapping[str, Any]) -> Formula:
    """Returns the formula of a Keras 3 cell, for weights that stay in Keras's order of gates."""
    own = {"reset_after": config["reset_after"]} if kind == "GRU" else {}
    spec = make_spec(kind, 1, 1, activations=_activations(kind, config, "3"), **own)
    return spec.formulas()[0]._replace(gate_order=_GATE_ORDER[kind])


def _unwrap(option: str, serialized: Any, *class_names: str) -> dict[str, Any]:
    """The config of a nested layer. A subclass could compute anything, so the class must match."""
    if not isinstance(serialized, Mapping) or "config" not in serialized:
        raise TypeError(f"{option} must be as get_config() gives it, got {serialized!r}")
    if serialized.get("class_name") not in class_names:
        raise ValueError(f"{option} must be {class_names[0]}, got {serialized.get('class_name')}")
    module = serialized.get("module", "keras")  # which older configs of Keras 2 do not record
    if str(module).partition(".")[0] not in _PACKAGES:
        raise ValueError(
            f"{option} must be Keras's own {serialized['class_name']}, got a class of that name "
            f"from {module or '__main__'}"
        )
    return dict(serialized["config"])


def _maths(kind: str, config: dict[str, Any]) -> dict[str, Any]:
    """The options of one direction that bear on its results."""
    if "cell" in config:  # keras.layers.RNN(LSTMCell(...))
        config |= _unwrap("cell", config.pop("cell"), _CLASS_NAMES[kind] + "Cell")
    maths = {
        name: value
        for name, value in config.items()
        if name not in _IGNORED and not name.endswith(_IGNORED_ENDINGS)
    }
    unknown = sorted(maths.keys() - _OPTIONS - _OWN_OPTIONS[kind])
    if unknown:
        raise ValueError(f"the config must be that of Keras's {_CLASS_NAMES[kind]}, got {unknown}")
    return maths


def _directions(kind: str, config: dict[str, Any]) -> list[dict[str, Any]]:
    """The options of each direction: two for a Bidirectional wrapper."""
    if not config.keys() & {"layer", "backward_layer", "merge_mode"}:
        return [_maths(kind, config)]
    merge_mode = config.pop("merge_mode", "concat")
    if merge_mode not in ("concat", None):
        raise ValueError(
            f"merge_mode must be 'concat' or None, got {merge_mode!r}: import with "
            "merge_mode='concat' and combine the two halves of the output"
        )
    forward, backward = (
        None if (nested := config.pop(name, None)) is None
        else _unwrap(name, nested, _CLASS_NAMES[kind], "RNN")
        for name in ("layer", "backward_layer")
    )  # fmt: skip
    pair = [_maths(kind, (forward or {}) | config)]
    pair.append(pair[0] | {"go_backwards": True} if backward is None else _maths(kind, backward))
    ways = [flag("go_backwards", options.get("go_backwards", False)) for options in pair]
    if ways != [False, True]:
        raise ValueError(
            f"go_backwards must be False for layer and True for backward_layer, got {ways}"
        )
    return pair


def _reset_after(config: Mapping[str, Any], bias: Array | None, version: str | None) -> bool:
    if "reset_after" in config:
        return flag("reset_after", config["reset_after"])
    if bias is None and version != "3":  # the default changed within Keras 2
        raise ValueError("reset_after must be given for a GRU without bias, whose shape would tell")
    return bias is None or bias.ndim == 2


def _cell(
    kind: str, weights: Sequence[Any], config: Mapping[str, Any], version: str | None
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Returns one direction's weights, and the options that both directions must share."""
    kernel = weight_array("kernel", weights[0])
    recurrent = weight_array("recurrent_kernel", weights[1])
    bias = weight_array("bias", weights[2]) if len(weights) == 3 else None
    if flag("use_bias", config.get("use_bias", bias is not None)) != (bias is not None):
        raise ValueError(f"use_bias is {config['use_bias']}, but got {len(weights)} weights")
    gates = KINDS[kind].gates
    check_matrix("kernel", kernel, f"(inputs, {gates} * units)")
    check_matrix("recurrent_kernel", recurrent, f"(units, {gates} * units)")
    units = integer("units", config.get("units", len(recurrent)), minimum=1)
    width = gates * units
    check_shape("recurrent_kernel", recurrent, (units, width), f"(units, {gates} * units)")
    check_shape("kernel", kernel, (len(kernel), width), f"(inputs, {gates} * units)")

    cell = {"weight_ih": kernel.T, "weight_hh": recurrent.T}
    shared: dict[str, Any] = {"hidden_size": units}
    if kind == "GRU":
        shared["reset_after"] = _reset_after(config, bias, version)
    if bias is not None:
        if kind != "RNN" and bias.shape == (2 * width,):
            raise ValueError(
                f"bias must not be CuDNN{kind}'s, of {2 * gates} * units, whose kernels are laid "
                f"out differently: load the saved weights into Keras's {kind}, which converts them"
            )
        if shared.get("reset_after"):
            check_shape("bias", bias, (2, width), "(2, 3 * units), with reset_after,")
            cell["bias_ih"], cell["bias_hh"] = bias
        else:
            check_shape("bias", bias, (width,), f"({gates} * units,)")
            cell["bias_ih"], cell["bias_hh"] = bias, np.zeros_like(bias)
    return {name: reorder_gates(array, _GATE_ORDER[kind]) for name, array in cell.items()}, shared


def convert(
    kind: str, weights: Sequence[Any], keras_version: int | str | None, config: Mapping[str, Any]
) -> Parts:
    if not isinstance(weights, (list, tuple)):
        raise TypeError(f"weights must be get_weights()'s list, got {type(weights).__name__}")
    version = _major_version(keras_version)
    directions = _directions(kind, dict(config))
    count, odd = divmod(len(weights), len(directions))
    if odd or count not in (2, 3):
        raise ValueError(
            "weights must be kernel, recurrent_kernel and an optional bias, twice over with the "
            f"config of a Bidirectional layer, got {len(weights)} arrays for "
            + ("one direction" if len(directions) == 1 else "two directions")
        )
    cells, shared = zip(
        *(
            _cell(kind, weights[d * count : (d + 1) * count], options, version)
            for d, options in enumerate(directions)
        ),
        strict=True,
    )
    if shared[-1] != shared[0]:
        raise ValueError(f"backward_layer must match layer's {shared[0]}, got {shared[-1]}")
    activations = [f for options in directions for f in _activations(kind, options, version)]
    reverse = flag("go_backwards", directions[0].get("go_backwards", False))
    if any(flag("time_major", options.get("time_major", False)) for options in directions):
        warn(
            "the Keras layer has time_major=True, which a cyops layer does not keep: call it on "
            "the same (steps, batch, features) without batch_first=True"
        )
    return single_layer(kind, cells, activations, reverse=reverse, **shared[0])
