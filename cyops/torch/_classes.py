"""Classes made at run time: one of our modules beneath a library's subclass, or frozen."""

import copyreg
from functools import cache
from typing import Any, SupportsIndex

import torch

from ._ctc_module import CTCLoss
from ._frozen.linear import FrozenLinear
from ._frozen.packed import Frozen
from ._frozen.recurrent import FrozenRecurrence
from ._libraries.seams import converted_class, loaded_classes
from ._recurrent.modules import GRU, LSTM, RNN

OURS: dict[type, type] = {
    torch.nn.LSTM: LSTM,
    torch.nn.GRU: GRU,
    torch.nn.RNN: RNN,
    torch.nn.CTCLoss: CTCLoss,
}
ORIGINALS = {ours: theirs for theirs, ours in OURS.items()}  # `class_for` adds its classes


class _Made(torch.nn.Module):
    """A base of the classes made at run time. A pickle names the original class in their place."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        recipe: Any = super().__reduce_ex__(2)
        make, arguments, *state = recipe
        if make is vars(copyreg)["__newobj__"] and type(self) in ORIGINALS:
            make, arguments = _new_module, (ORIGINALS[type(self)], isinstance(self, Frozen))
        return make, arguments, *state


def known_base(kind: type) -> Any:
    """The library class that `kind` is or extends, if cyops replaces that class, or else None."""
    known = (*OURS, torch.nn.Linear, *loaded_classes())
    return next((base for base in known if issubclass(kind, base)), None)


@cache
def class_for(original: type, frozen: bool) -> type:
    """The class that a converted or frozen module gets. `original` must have a `known_base`."""
    base = known_base(original)
    if base in OURS:
        if not frozen and (original is base or issubclass(original, OURS[base])):
            return OURS.get(original, original)
        ours = [*[FrozenRecurrence] * frozen, OURS[base]]
    else:
        ours = [FrozenLinear if base is torch.nn.Linear else converted_class(base)]
    in_front = [] if original is base else [original]
    members = {"__module__": "cyops.torch", "__doc__": original.__doc__}
    made = type(original.__name__, (*in_front, _Made, *ours), members)
    ORIGINALS[made] = original
    return made


def _new_module(original: type, frozen: bool) -> Any:
    return object.__new__(class_for(original, frozen))
