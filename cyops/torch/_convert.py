"""Changing the class of a model's modules, and nothing else about them."""

import warnings
from typing import TypeVar

import torch
from torch.nn.utils import parametrize

from ._ctc_module import CTCLoss
from ._modules import GRU, LSTM, RNN
from ._tensors import DTYPES

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS: dict[type, type] = {
    torch.nn.LSTM: LSTM,
    torch.nn.GRU: GRU,
    torch.nn.RNN: RNN,
    torch.nn.CTCLoss: CTCLoss,
}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}


def _modules_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return list(model.modules())


def _change_class(module: torch.nn.Module, classes: dict[type, type]) -> None:
    new = classes.get(parametrize.type_before_parametrizations(module))
    if new is None:
        return
    if parametrize.is_parametrized(module):  # its class is a subclass made for it, with properties
        new = type(type(module).__name__, (new,), dict(vars(type(module))))
    module.__class__ = new


def convert(model: Model) -> Model:
    """Makes each `torch.nn` LSTM, GRU, RNN and CTCLoss of `model` ours, in place, and returns it.

    Parameters, hooks and mode stay. Subclasses are left alone, as are modules whose parameters are
    not float32 or float64 on the CPU.
    """
    for module in _modules_of(model):
        if isinstance(module, tuple(_OURS)) and all(
            weight.is_cpu and weight.dtype in DTYPES for weight in module.parameters()
        ):
            _change_class(module, _OURS)
    return model


def revert(model: Model) -> Model:
    """Makes each of our modules in `model` that of `torch.nn`, in place, and returns it.

    Parameters, hooks and mode stay. A subclass of ours is left alone, with a warning.
    """
    for module in _modules_of(model):
        _change_class(module, _THEIRS)
        if isinstance(module, tuple(_THEIRS)):
            name = type(module).__name__
            warnings.warn(f"cyops.torch.revert leaves the subclass {name} as it is", stacklevel=2)
    return model
