"""Changing the classes of a model's modules, in place."""

from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from .._checks import flag, warn
from .._quantized import INTEGER_DTYPES, dtype_name
from ._bridge.private import stored_weights
from ._bridge.tensors import DTYPES, is_dense
from ._classes import ORIGINALS, OURS, class_for
from ._recurrent.frozen import Frozen, freeze, packed_layer, thaw

Model = TypeVar("Model", bound=torch.nn.Module)

_RECURRENT = (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)


def _modules_of(model: torch.nn.Module, kinds: tuple[type, ...]) -> dict[str, Any]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def _own_class(module: torch.nn.Module) -> type:
    return parametrize.type_before_parametrizations(module)


def _original_class(module: torch.nn.Module) -> type:
    return ORIGINALS.get(_own_class(module), _own_class(module))


def _set_class(module: torch.nn.Module, new: type) -> None:
    if new is _own_class(module):
        return
    if parametrize.is_parametrized(module):  # its class is a subclass made for it, with properties
        new = type(type(module).__name__, (new,), dict(vars(type(module))))
    module.__class__ = new


def _allowed(caller: str, modules: dict[str, Any], subclasses: bool | None) -> dict[str, Any]:
    """The modules, less those that `subclasses` leaves alone."""
    if subclasses is not None and flag("subclasses", subclasses):
        return modules
    find_class = _own_class if subclasses is None else _original_class  # None: unless converted
    classes = {name: find_class(module) for name, module in modules.items()}
    left = [kind for kind in classes.values() if kind not in OURS and kind not in ORIGINALS]
    if left and subclasses is None:
        names = ", ".join(dict.fromkeys(f"{kind.__module__}.{kind.__qualname__}" for kind in left))
        warn(
            f"cyops.torch.{caller} leaves these subclasses as they are: {names}; pass "
            f"subclasses=True to include them, or subclasses=False for no warning"
        )
    return {name: module for name, module in modules.items() if classes[name] not in left}


def convert(model: Model, *, subclasses: bool | None = None) -> Model:
    """Makes each `torch.nn` LSTM, GRU, RNN and CTCLoss of `model` ours, in place, and returns it.

    Parameters, hooks and mode stay. With `subclasses`, ours goes beneath a subclass, whose methods
    stay in front; None warns of those left alone. Modules whose parameters are not float32 or
    float64 on the CPU are left alone too.
    """
    suitable = {
        name: module
        for name, module in _modules_of(model, tuple(OURS)).items()
        if not isinstance(module, tuple(OURS.values()))
        and all(weight.is_cpu and weight.dtype in DTYPES for weight in module.parameters())
    }
    modules = _allowed("convert", suitable, subclasses).values()
    for module, new in [(module, class_for(_own_class(module), False)) for module in modules]:
        _set_class(module, new)
    return model


def _check_freezable(path: str, module: torch.nn.RNNBase) -> None:
    weights = stored_weights(module)
    if parametrize.is_parametrized(module) or any(weight is None for weight in weights.values()):
        raise ValueError(
            f"{path} must have plain parameters, got computed weights; make them plain with "
            f"parametrize.remove_parametrizations, prune.remove or the like"
        )
    for name, weight in weights.items():
        if not is_dense(weight, DTYPES):
            got = f"{weight.dtype} on {weight.device}"
            raise ValueError(f"{path}.{name} must be float32 or float64 on the CPU, got {got}")


def _dtype_name(argument: str, value: Any) -> str:
    value = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
    return dtype_name(argument, value, (*INTEGER_DTYPES, "float32"))


def quantize(
    model: Model, dtype: Any, *, input_dtype: Any = None, subclasses: bool | None = None
) -> Model:
    """Freezes each recurrent module of `model` for inference, in place, and returns it.

    The weights are packed once, as "int8", "int16" or "float32". `input_dtype` is that of
    `cyops.LSTM.quantize`, and `subclasses` that of `convert`. An error leaves the model as it was.
    """
    dtype = _dtype_name("dtype", dtype)
    input_dtype = None if input_dtype is None else _dtype_name("input_dtype", input_dtype)
    if dtype == "float32" and input_dtype in INTEGER_DTYPES:
        raise ValueError(f"input_dtype must be None or float32, as dtype is, got {input_dtype}")
    changes = []
    for name, module in _allowed("quantize", _modules_of(model, _RECURRENT), subclasses).items():
        _check_freezable(path := f"model.{name}".rstrip("."), module)
        try:
            layer = packed_layer(module, dtype, input_dtype)
        except ValueError as error:
            raise ValueError(f"in {path}, {error}") from error
        changes.append((module, class_for(_original_class(module), True), layer))
    for module, new, layer in changes:
        _set_class(module, new)
        freeze(module, layer)
    return model


def revert(model: Model) -> Model:
    """Gives each module of `model` the class that it had without cyops, in place, and returns it.

    Parameters, hooks and mode stay; a frozen module gets new, dequantised parameters. A subclass of
    ours is left as that, with a warning.
    """
    for module in _modules_of(model, tuple(OURS.values())).values():
        if isinstance(module, Frozen):
            thaw(module)
        _set_class(module, _original_class(module))
        if isinstance(module, tuple(OURS.values())):
            warn(f"cyops.torch.revert leaves the subclass {type(module).__name__} as it is")
    return model
