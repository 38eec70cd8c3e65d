"""Classes made at run time, with one of our modules beneath a library's subclass, or frozen."""

import copyreg
from functools import cache
from typing import Any, SupportsIndex

import torch

from ._ctc_module import CTCLoss
from ._recurrent.frozen import Frozen
from ._recurrent.modules import GRU, LSTM, RNN

OURS: dict[type, type] = {
    torch.nn.LSTM: LSTM,
    torch.nn.GRU: GRU,
    torch.nn.RNN: RNN,
    torch.nn.CTCLoss: CTCLoss,
}
ORIGINALS = {ours: theirs for theirs, ours in OURS.items()}  # and those of the classes made here


class _Made(torch.nn.Module):
    """A pickle cannot name such a class, so it names the original."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        recipe: Any = super().__reduce_ex__(2)
        make, arguments, *state = recipe
        if make is vars(copyreg)["__newobj__"] and type(self) in ORIGINALS:
            make, arguments = _new_module, (ORIGINALS[type(self)], isinstance(self, Frozen))
        return make, arguments, *state


@cache
def class_for(original: type, frozen: bool) -> type:
    """What takes the place of a class of torch.nn's, or of a subclass."""
    ours = next(ours for theirs, ours in OURS.items() if issubclass(original, theirs))
    if not frozen and (original in OURS or issubclass(original, ours)):
        return OURS.get(original, original)
    in_front = [] if original in OURS else [original]
    bases = (*in_front, _Made, *[Frozen] * frozen, ours)
    made = type(
        original.__name__, bases, {"__module__": "cyops.torch", "__doc__": original.__doc__}
    )
    ORIGINALS[made] = original
    return made


def _new_module(original: type, frozen: bool) -> Any:
    return object.__new__(class_for(original, frozen))
