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
    """The reason to leave a recurrent module alone, if ours cannot stand in for its kind."""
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
    """The `nn.Linear` modules that gain by freezing, by their paths.

    Subclasses are left out, as they may use their weights in another way.
    """
    return {
        path: module
        for path, module in modules_of(model).items()
        if _original_class(module) is torch.nn.Linear and gains_by_freezing(module)
    }


def _reasons(
    modules: dict[str, Any], kinds: tuple[type, ...], done: type, subclasses: bool | None
) -> dict[str, str | None]:
    """For each recurrent module, by its path, the reason why it stays on PyTorch's code, or None.

    It covers these `kinds` and the other libraries' that cyops knows. It leaves out the modules
    that are `done` already, and the subclasses if the user has declined them.
    """
    subclasses = None if subclasses is None else flag("subclasses", subclasses)
    reasons: dict[str, str | None] = {}
    kinds = (*kinds, *loaded_classes())
    for path, module in modules.items():
        if not isinstance(module, kinds):
            if reason := _foreign_kind(module):
                reasons[path] = reason
        elif not (isinstance(module, done) or (subclasses is False and _is_subclass(module))):
            is_unasked = subclasses is None and _own_class(module) not in ORIGINALS
            reasons[path] = (
                _SUBCLASS if is_unasked and _is_subclass(module) else _unlike_ours(module)
            )
    return reasons


def _unfit_linear(module: Any) -> str | None:
    is_plain = all([is_dense(weight, DTYPES) for weight in stored_weights(module).values()])
    return None if is_plain else "its weights are not plain float parameters on the CPU"


def _warn_of_the_rest(
    caller: str, modules: dict[str, Any], reasons: dict[str, str | None], kinds: tuple[type, ...]
) -> None:
    """One warning names the modules that are left, or says that there were none to change."""
    left: dict[str, list[str]] = {}  # by the reason
    for path, reason in reasons.items():
        if reason:
            kind = _original_class(modules[path])
            left.setdefault(reason, []).append(f"{path} ({kind.__module__}.{kind.__qualname__})")
    of_interest = (*kinds, *loaded_classes(), *[Leaf] * (caller == "convert"))
    if left:
        lines = [f"\n  {', '.join(paths)}: {reason}" for reason, paths in left.items()]
        warn(f"cyops.torch.{caller} leaves these modules to PyTorch:{''.join(lines)}")
    elif not (reasons or any(isinstance(module, of_interest) for module in modules.values())):
        names = ", ".join(kind.__name__ for kind in kinds)
        warn(
            f"the model has nothing for cyops.torch.{caller}, which changes torch.nn's {names}, "
            f"transformers' Mamba and Mamba2, and pytorch-crf's CRF"
        )


def convert(model: Model, *, subclasses: bool | None = None, precision: Any = None) -> Model:
    """Makes the recurrent modules of a model run and train on cyops, in place.

    It changes the class of each `torch.nn` LSTM, GRU, RNN and CTCLoss to the class of that name in
    `cyops.torch`. It also converts transformers' Mamba and Mamba2, and pytorch-crf's CRF.
    Parameters, hooks, parametrisations and the training mode stay as they are.

    Parameters
    ----------
    model : torch.nn.Module
        A whole model, or a single module.
    subclasses : bool, optional
        True converts the subclasses of those modules too. False leaves them alone. By default they
        are left alone with a warning.
    precision : {"int16", "float32"}, optional
        "int16" lets large layers round the factors of their matrix products to 16 bits, which is
        faster. "float32" takes that permission back, though autocast still rounds. By default each
        module keeps its precision.

    Returns
    -------
    torch.nn.Module
        The same `model`.

    Notes
    -----
    **The warning.** One warning names the recurrent modules that stay on PyTorch's code, and says
    why. They are cells such as `nn.LSTMCell`, TorchScript modules, modules that PyTorch has
    quantised, and subclasses that override a helper of `forward`, such as `permute_hidden`. There
    is also a warning if the model has nothing to convert.

    **Subclasses.** The class of cyops goes between a subclass and its `torch.nn` base, so the
    subclass's own methods still come first. Its `forward` must reach cyops through
    `super().forward`. A call of `nn.LSTM.forward(self, x)` stays on PyTorch.

    **Devices.** A module on a GPU or in half precision is converted too. It runs PyTorch's own code
    until it is float32 or float64 on the CPU.

    Examples
    --------
    >>> import torch
    >>> import cyops.torch
    >>> cyops.torch.convert(torch.nn.GRU(8, 16))
    GRU(8, 16, cyops=float)
    """
    may_round = permits_rounding(_as_name(precision))
    modules, kinds = modules_of(model), tuple(OURS)
    reasons = _reasons(modules, kinds, Leaf, subclasses)
    _warn_of_the_rest("convert", modules, reasons, kinds)
    # A module of torch.nn that overrides a helper still gets our class, which takes `lengths`.
    chosen = [
        modules[path]
        for path, reason in reasons.items()
        if not reason or (reason != _SUBCLASS and isinstance(modules[path], kinds))
    ]
    for module, new in [(module, class_for(_own_class(module), False)) for module in chosen]:
        _set_class(module, new)
    for module in model.modules():
        if precision is not None and isinstance(module, OnKernels):
            vars(module)["_cyops_may_round"] = may_round
    return model


def _as_name(dtype: Any) -> Any:
    """The name of a PyTorch dtype. Any other value is returned as it is."""
    if not isinstance(dtype, torch.dtype):
        return dtype
    return "int8" if dtype is torch.qint8 else str(dtype).removeprefix("torch.")


def _dtype_name(argument: str, value: Any) -> str:
    return dtype_name(argument, _as_name(value), (*INTEGER_DTYPES, "float32"))


def _float_uses(model: torch.nn.Module, frozen: set[torch.nn.Module]) -> Counter[int]:
    """Counts, by `id`, the uses of each parameter other than as a weight of a frozen module."""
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
    """Freezes each recurrent module of a model for inference, in place.

    A frozen module has its weights packed into a layer of cyops, usually as integers, and its calls
    reuse that layer. It keeps its attributes, its inputs and its float parameters, and is still an
    instance of its class. The model need not be converted first. Its Mambas and CRFs are only
    converted, as by `convert`. An error leaves the model as it was, and `revert` undoes the call.

    Parameters
    ----------
    model : torch.nn.Module
        The weights to freeze must be plain float32 or float64 parameters on the CPU.
    dtype : {"int16", "int8", "float32"}
        The type of the packed weights. "float32" packs them without rounding.
    input_dtype : {"int16", "int8", "float32"}, optional
        The type of the first layer's product with its input, as in `cyops.LSTM.quantize`. By
        default it is one step wider than `dtype`.
    subclasses : bool, optional
        As in `convert`.
    linear : bool, default False
        Whether to also freeze each `nn.Linear` that has at least 64 inputs, 64 outputs and 65,536
        weights. Subclasses of `nn.Linear` are left alone.

    Returns
    -------
    torch.nn.Module
        The same `model`.

    Notes
    -----
    **Reading the weights.** A weight or the `state_dict` gives the true values, not the rounded
    ones. NumPy views of them are read-only.

    **Changing the weights.** The next call packs the weights again if you replace or load them, or
    write to a weight, its `.data` or the `state_dict`. Setting `.data` takes a copy.

    A frozen module sees only the writes that PyTorch counts. It misses a write that reaches a
    weight's memory from outside: through a NumPy array or a `.data` taken before freezing, DLPack,
    the storage, the `.data` of another tensor on that memory, or another process. On PyTorch 2.7 it
    also misses `broadcast` and `scatter` of `torch.distributed`. Call `quantize` again after such
    a write.

    **Copies and pickles.** `copy.deepcopy` gives a copy with the true values and the same tied
    weights. A pickle holds only the integers, and loads with their dequantised values. An optimiser
    in the same pickle gets copies of its own. The exception is a weight that is tied to an unfrozen
    part of `model`: it is pickled as floats, and stays tied.

    **Errors.** A backward pass through a frozen module raises `RuntimeError`. To train only what
    follows the module, call its `requires_grad_(False)`. A call also raises `RuntimeError` on
    another device, in half precision, with weights that are computed or not finite, under a tracer,
    with input of a tensor subclass, or with dropout outside `eval()`. `torch.compile` breaks its
    graph at a frozen module.

    **float64.** With float64 weights, the inputs and results are float64, but the layer computes
    in float32.

    **Transformers.** Once its `Linear` modules are frozen, an `nn.TransformerEncoder` no longer
    gives zeros at padded positions. It gives the values that it has with gradients enabled.

    Examples
    --------
    >>> import torch
    >>> import cyops.torch
    >>> model = cyops.torch.quantize(torch.nn.GRU(8, 16).eval(), "int16")
    >>> model
    GRU(8, 16, cyops=frozen int16)
    >>> with torch.no_grad():
    ...     y, h = model(torch.randn(9, 3, 8))
    """
    dtype = _dtype_name("dtype", dtype)
    input_dtype = None if input_dtype is None else _dtype_name("input_dtype", input_dtype)
    if dtype == "float32" and input_dtype in INTEGER_DTYPES:
        raise ValueError(f"input_dtype must be None or float32, as dtype is, got {input_dtype}")
    formats = {} if dtype == "float32" else {"weight_dtype": dtype, "input_dtype": input_dtype}
    linears = large_linears(model) if flag("linear", linear) else {}
    modules = modules_of(model)
    reasons = _reasons(modules, _RECURRENT, Converted, subclasses)
    reasons |= {path: _unfit_linear(module) for path, module in linears.items()}
    _warn_of_the_rest("quantize", modules, reasons, _RECURRENT)
    chosen = {path: modules[path] for path, reason in reasons.items() if not reason}
    frozen = {p: m for p, m in chosen.items() if p in linears or isinstance(m, _RECURRENT)}
    changes = [
        (module, class_for(_original_class(module), True), quantized_layer(module, path, formats))
        for path, module in frozen.items()
    ]
    uses = _float_uses(model, {*frozen.values()})
    for module in [module for path, module in chosen.items() if path not in frozen]:
        _set_class(module, class_for(_own_class(module), False))
    for module, new, layer in changes:
        _set_class(module, new)
        freeze(module, layer, [name for name, w in stored_weights(module).items() if uses[id(w)]])
    return model


def revert(model: Model) -> Model:
    """Undoes `convert` and `quantize`: gives each module its class without cyops, in place.

    A `cyops.torch` LSTM, GRU, RNN or CTCLoss that you built directly becomes that of `torch.nn`.
    Your own subclass of one of those is left as it is, with a warning. While `cyops.enable` is in
    force, the reverted modules still run on cyops.

    Parameters
    ----------
    model : torch.nn.Module
        It keeps its hooks, its mode and the same `Parameter` objects, so optimisers and tied
        weights still hold.

    Returns
    -------
    torch.nn.Module
        The same `model`.

    Examples
    --------
    >>> import torch
    >>> import cyops.torch
    >>> type(cyops.torch.revert(cyops.torch.GRU(8, 16))) is torch.nn.GRU
    True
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
