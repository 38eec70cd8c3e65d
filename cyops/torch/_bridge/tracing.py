"""Which way a call goes. PyTorch's tracers and transforms cannot see into the kernels.

- A plain eager call runs the kernels directly.
- `torch.compile` gets them as `torch.library` operators.
- Anything else, known or not, gets PyTorch's standard operators.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.fx.proxy import TraceError

from .private import is_followed

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def _has_stand_in(values: Iterable[Any]) -> bool:
    """Whether one of them, such as a fake or sharded tensor, gives operators its own meaning."""
    for value in values:
        if value is None or type(value) in PLAIN_TENSORS:
            continue
        if isinstance(value, Proxy) or (isinstance(value, Tensor) and not value.is_nested):
            return True
        if isinstance(value, (tuple, list)) and _has_stand_in(value):
            return True
    return False


def needs_standard_operators(values: Iterable[Any]) -> bool:
    """Whether something follows this call that must see more than the kernels' results."""
    return is_followed() or _has_stand_in(values)


def run_standard(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function of standard operators, and answers for their refusals."""
    if torch.compiler.is_dynamo_compiling():
        return function(*arguments)
    try:
        return function(*arguments)
    except (RuntimeError, TraceError) as error:
        raise RuntimeError(
            f"cyops.torch.{name} runs PyTorch's own operators under a tracer or transform, as "
            f"modules do after cyops.torch.revert, and they refused: {error}"
        ) from error


def fx_tracer(values: Iterable[Any]) -> Any:
    """The tracer of `torch.fx.symbolic_trace`, if one of the values comes from it."""
    for value in values:
        if type(value) is Tensor:
            continue
        if isinstance(value, Proxy):
            return value.tracer
        if isinstance(value, (tuple, list)):
            tracer = fx_tracer(value)
            if tracer is not None:
                return tracer
    return None


def refuse_scripting(*_: Any) -> NoReturn:
    raise RuntimeError(
        "cyops.torch cannot be scripted; use torch.export, torch.jit.trace or cyops.torch.revert"
    )


class Leaf(torch.nn.Module):
    """One node to `torch.fx`, which would grant that only to modules of `torch.nn`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tracer = fx_tracer((*args, *kwargs.values()))
        if tracer is None:
            return super().__call__(*args, **kwargs)
        return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_scripting()
