"""A frozen module's parameters. They keep their values, and their module notices writes to them.

PyTorch counts the writes to a tensor and its views, and a frozen module compares those counts.
These classes close the usual ways round the count: `.data`, NumPy, fused optimisers, collectives.
"""

from copy import deepcopy
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn import Parameter

from .private import base_of, count_writes, never_compile_alone, outside_graphs, without_subclasses


@outside_graphs
def _follow_up(function: Any, given: list[Any], result: Any) -> None:
    """Counts a write that PyTorch does not, and guards the views that `function` has made."""
    is_collective = str(getattr(function, "__module__", "")).startswith("torch.distributed")
    if is_collective or getattr(function, "__name__", "").startswith("_fused_"):
        given += [item for group in given if isinstance(group, (list, tuple)) for item in group]
        increment_version([item for item in given if isinstance(item, Watched)])
    is_detached = function in (Tensor.detach, torch.detach)
    for item in result if isinstance(result, tuple) else [result]:
        if type(item) is Tensor and (is_detached or isinstance(base_of(item), Watched)):
            item.__class__ = Watched
    if function in (Tensor.numpy, Tensor.__array__):
        result.flags.writeable = False


class Watched(Tensor):
    """A tensor whose writes are all counted, as are those of its views.

    Its copies and pickles are of the class that it had before.
    """

    unwatched_class: type = Tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with without_subclasses():
            result = function(*args, **(kwargs or {}))
        if not torch.compiler.is_dynamo_compiling():
            _follow_up(function, [*args, *(kwargs or {}).values()], result)
        return result

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Sets the data to a copy of `value`, as later writes to `value` would not be counted."""
        if value is not self:  # as in a `to` that changes nothing
            with torch.inference_mode(False):
                vars(Tensor.__base__)["data"].__set__(self, value.detach().clone())
            increment_version(self)

    @property
    def _is_param(self) -> bool:
        return False

    @_is_param.setter
    def _is_param(self, _: bool) -> None:
        """`Parameter(view)` sets this, and would leave the parameter of another model watched."""
        self.__class__ = Parameter  # type: ignore[assignment]

    def _unwatched(self) -> Any:
        alias = self.detach().requires_grad_(self.requires_grad)
        alias.__class__ = self.unwatched_class
        vars(alias).update(vars(self))
        return alias

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._unwatched().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return deepcopy(self._unwatched(), memo)

    def __format__(self, format_spec: str) -> str:
        return format(self._unwatched(), format_spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._unwatched())


# Compiled as a frame of its own, it would be reused for the getter of any attribute.
never_compile_alone(Watched.__torch_function__.__func__)  # type: ignore[attr-defined]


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
        increment_version(parameter)  # for any other frozen module that shares it
