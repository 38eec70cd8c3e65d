"""Changing the classes of a model's modules, in place."""

from collections import Counter
from typing import Any, TypeVar

import torch
from torch.ao.nn import quantizable
from torch.ao.nn.quantized import dynamic
from torch.nn.utils import parametrize

from .._checks import flag, warn
from .._quantized import INTEGER_DTYPES, dtype_name
from .._recurrent.precision import permits_rounding
from ._bridge.private import stored_weights
from ._bridge.tensors import DTYPES, is_dense
from ._bridge.tracing import Leaf
from ._classes import ORIGINALS, OURS, class_for, known_base
from ._frozen.linear import gains_by_freezing
from ._frozen.packed import Frozen, freeze, quantized_layer, thaw
from ._libraries.seams import Converted, loaded_classes, replaced_helper, unknown_version
from ._recurrent.modules import OnKernels, overridden_helpers

Model = TypeVar("Model", bound=torch.nn.Module)

_RECURRENT = (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)
_SCRIPTED_NAMES = ("LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell")
_QUANTISED = (dynamic.LSTM, dynamic.GRU, dynamic.LSTMCell, dynamic.GRUCell, quantizable.LSTM)
_SUBCLASS = "a subclass; pass subclasses=True to include it, or subclasses=False for no warning"


def modules_of(model: torch.nn.Module) -> dict[str, Any]:
    """All the modules of a model, by their paths."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return dict(model.named_modules(prefix="model"))


def _own_class(module: Any) -> type:
    return parametrize.type_before_parametrizations(module)


def _original_class(module: Any) -> type:
    return ORIGINALS.get(_own_class(module), _own_class(module))


def _set_class(module: Any, new: type) -> None:
    if new is _own_class(module):
        return
    if parametrize.is_parametrized(module):  # its class is a subclass made for it, with properties
        new = type(type(module).__name__, (new,), dict(vars(type(module))))
    module.__class__ = new


def _foreign_kind(module: torch.nn.Module) -> str | None:
    """What it is, if it is a recurrent module that ours cannot stand in for."""
    if isinstance(module, torch.jit.ScriptModule):
        is_recurrent = getattr(module, "original_name", None) in _SCRIPTED_NAMES
        return "TorchScript; convert the model that it was made from" if is_recurrent else None
    if isinstance(module, torch.nn.RNNCellBase):
        return "a cell; give its loop to cyops.torch.scan"
    if isinstance(module, _QUANTISED):
        return "quantised by PyTorch; give the float model to cyops.torch.quantize"
    return None


def _is_subclass(module: Any) -> bool:
    """Whether its class extends one that we replace, and is not ours."""
    kind = _original_class(module)
    return known_base(kind) not in (kind, torch.nn.Linear, None)


def has_subclasses(model: torch.nn.Module) -> bool:
    return any(map(_is_subclass, model.modules()))


def _unlike_ours(module: Any) -> str | None:
    """Why a module of a kind that we replace might not compute what ours does."""
    kind, seams = _original_class(module), loaded_classes()
    base = known_base(kind)
    if base in seams:
        return unknown_version(base) or replaced_helper(seams[base], module)
    helpers = " and ".join(overridden_helpers(kind))
    return f"overrides {helpers}, which only PyTorch's code calls" if helpers else None


def large_linears(model: torch.nn.Module) -> dict[str, Any]:
    """By their paths. A subclass has its own idea of its weights, so none is among them."""
    return {
        path: module
        for path, module in modules_of(model).items()
        if _original_class(module) is torch.nn.Linear and gains_by_freezing(module)
    }


def _chosen(
    caller: str,
    model: torch.nn.Module,
    kinds: tuple[type, ...],
    subclasses: bool | None,
    linears: dict[str, Any],
) -> dict[str, Any]:
    """Those of these kinds and of the `linears` that may change, by their paths.

    One warning names the others.
    """
    subclasses = None if subclasses is None else flag("subclasses", subclasses)
    modules, chosen, all_kinds = modules_of(model), {}, (*kinds, *loaded_classes())
    left: dict[str, list[str]] = {}  # by the reason
    for path, module in modules.items():
        kind, reason = _original_class(module), _foreign_kind(module)
        if path in linears:
            is_plain = all([is_dense(weight, DTYPES) for weight in stored_weights(module).values()])
            reason = None if is_plain else "its weights are not plain float parameters on the CPU"
        elif isinstance(module, all_kinds):
            is_done = isinstance(module, Leaf if caller == "convert" else Converted)
            if is_done or (_is_subclass(module) and subclasses is False):
                continue
            is_new = subclasses is None and _own_class(module) not in ORIGINALS
            reason = _SUBCLASS if is_new and _is_subclass(module) else _unlike_ours(module)
            # Such a module still gets our class, which takes `lengths`, but it cannot be frozen.
            if reason != _SUBCLASS and caller == "convert" and isinstance(module, kinds):
                chosen[path] = module
        if reason:
            left.setdefault(reason, []).append(f"{path} ({kind.__module__}.{kind.__qualname__})")
        elif path in linears or isinstance(module, all_kinds):
            chosen[path] = module
    of_interest = (*all_kinds, Leaf) if caller == "convert" else all_kinds
    if left:
        lines = [f"\n  {', '.join(paths)}: {reason}" for reason, paths in left.items()]
        warn(f"cyops.torch.{caller} leaves these modules to PyTorch:{''.join(lines)}")
    elif not (chosen or any(isinstance(module, of_interest) for module in modules.values())):
        names = ", ".join(kind.__name__ for kind in kinds)
        warn(
            f"the model has nothing for cyops.torch.{caller}, which changes torch.nn's {names}, "
            f"transformers' Mamba and Mamba2, and pytorch-crf's CRF"
        )
    return chosen


def convert(model: Model, *, subclasses: bool | None = None, precision: Any = None) -> Model:
    """Makes each `torch.nn` LSTM, GRU, RNN and CTCLoss of `model` ours, in place, and returns it.

    So it does with transformers' Mamba and Mamba2, and pytorch-crf's CRF. Parameters, hooks and
    mode stay. With `subclasses`, ours goes beneath a subclass, whose methods stay in front. One
    warning names the recurrent modules that are left alone, and why.

    With `precision="int16"`, large calls round the factors of their products to 16 bits, as they do
    under autocast. "float32" takes that back, and None leaves each module as it is.
    """
    may_round = permits_rounding(_as_name(precision))
    modules = _chosen("convert", model, tuple(OURS), subclasses, {}).values()
    for module, new in [(module, class_for(_own_class(module), False)) for module in modules]:
        _set_class(module, new)
    for module in model.modules():
        if precision is not None and isinstance(module, OnKernels):
            vars(module)["_cyops_may_round"] = may_round
    return model


def _as_name(dtype: Any) -> Any:
    """Of one of PyTorch's dtypes. Anything else stays as it is."""
    if not isinstance(dtype, torch.dtype):
        return dtype
    return "int8" if dtype is torch.qint8 else str(dtype).removeprefix("torch.")


def _dtype_name(argument: str, value: Any) -> str:
    return dtype_name(argument, _as_name(value), (*INTEGER_DTYPES, "float32"))


def _float_uses(model: torch.nn.Module, frozen: set[torch.nn.Module]) -> Counter[int]:
    """How often each parameter, by its identity, is more than a weight of a frozen module."""
    uses: Counter[int] = Counter()
    for module in modules_of(model).values():
        uses.update(id(w) for _, w in module.named_parameters("", False, remove_duplicate=False))
        if module in frozen or isinstance(module, Frozen):
            uses.subtract(map(id, stored_weights(module).values()))
    return uses


def quantize(
    model: Model,
    dtype: Any,
    *,
    input_dtype: Any = None,
    subclasses: bool | None = None,
    linear: bool = False,
) -> Model:
    """Freezes each recurrent module of `model` for inference, in place, and returns it.

    The weights are packed as "int8", "int16" or "float32". `input_dtype` is that of
    `cyops.LSTM.quantize`, and `subclasses` that of `convert`. With `linear`, each large `nn.Linear`
    is frozen too. Mambas and CRFs are converted. An error leaves the model as it was.
    """
    dtype = _dtype_name("dtype", dtype)
    input_dtype = None if input_dtype is None else _dtype_name("input_dtype", input_dtype)
    if dtype == "float32" and input_dtype in INTEGER_DTYPES:
        raise ValueError(f"input_dtype must be None or float32, as dtype is, got {input_dtype}")
    formats = {} if dtype == "float32" else {"weight_dtype": dtype, "input_dtype": input_dtype}
    linears = large_linears(model) if flag("linear", linear) else {}
    chosen = _chosen("quantize", model, _RECURRENT, subclasses, linears)
    modules = {p: m for p, m in chosen.items() if p in linears or isinstance(m, _RECURRENT)}
    changes = [
        (module, class_for(_original_class(module), True), quantized_layer(module, path, formats))
        for path, module in modules.items()
    ]
    uses = _float_uses(model, {*modules.values()})
    for module in [module for path, module in chosen.items() if path not in modules]:
        _set_class(module, class_for(_own_class(module), False))
    for module, new, layer in changes:
        _set_class(module, new)
        freeze(module, layer, [name for name, w in stored_weights(module).items() if uses[id(w)]])
    return model


def revert(model: Model) -> Model:
    """Gives each module of `model` the class that it had without cyops, in place, and returns it.

    Parameters, hooks and mode stay. A subclass of ours is left as that, with a warning.
    """
    ours = (*OURS.values(), Frozen, Converted)
    for module in [module for module in modules_of(model).values() if isinstance(module, ours)]:
        if isinstance(module, Frozen):
            thaw(module)
        vars(module).pop("_cyops_may_round", None)
        _set_class(module, _original_class(module))
        if isinstance(module, ours):
            warn(f"cyops.torch.revert leaves the subclass {type(module).__name__} as it is")
    return model
