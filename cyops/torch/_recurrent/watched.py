"""A frozen module's parameters. They keep their values, and no write to them goes unnoticed.

PyTorch counts the writes to a tensor and its views, and a frozen module compares those counts.
These classes close the ways round the count.
"""

from copy import deepcopy
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn import Parameter

from .._bridge.private import base_of, count_writes


def _writes_uncounted(function: Any) -> bool:
    """Fused optimisers and collectives do."""
    is_collective = str(getattr(function, "__module__", "")).startswith("torch.distributed")
    return is_collective or getattr(function, "__name__", "").startswith("_fused_")


class Watched(Tensor):
    """Its views are watched too. Copies and pickles are of the class that it had before."""

    unwatched_class: type = Tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = Parameter.__torch_function__(function, types, args, kwargs or {})
        if _writes_uncounted(function):
            given = [*args, *(kwargs or {}).values()]
            given += [item for group in given if isinstance(group, (list, tuple)) for item in group]
            increment_version([item for item in given if isinstance(item, Watched)])
        for item in result if isinstance(result, tuple) else [result]:
            is_plain = type(item) is Tensor
            if is_plain and (function in _DETACHERS or isinstance(base_of(item), Watched)):
                item.__class__ = Watched
        if function in _EXPORTERS:
            result.flags.writeable = False
        return result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """It takes a copy, as writes to `value` would not be counted here."""
        if value is not self:  # as in a `to` that changes nothing
            with torch.inference_mode(False):
                vars(Tensor.__base__)["data"].__set__(self, value.detach().clone())
            increment_version(self)

    def _unwatched(self) -> Any:
        alias = self.detach().requires_grad_(self.requires_grad)
        alias.__class__ = self.unwatched_class
        vars(alias).update(vars(self))
        return alias

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unwatched().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return deepcopy(self._unwatched(), memo)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._unwatched())


_DETACHERS = (Tensor.detach, torch.detach)
_EXPORTERS = (Tensor.numpy, Tensor.__array__)


@cache
def _watched_class(original: type) -> type:
    return type(original.__name__, (Watched, original), {"unwatched_class": original})


def watch(parameter: Parameter) -> None:
    if not isinstance(parameter, Watched):
        count_writes(parameter)
        parameter.__class__ = _watched_class(type(parameter))


def unwatch(parameter: Any) -> None:
    if isinstance(parameter, Watched):
        parameter.__class__ = parameter.unwatched_class
