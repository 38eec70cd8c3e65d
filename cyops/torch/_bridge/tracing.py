"""Who follows a call. PyTorch's tracers and transforms cannot see into the kernels.

- A plain eager call runs the kernels directly.
- `torch.compile` gets them as `torch.library` operators.
- Anything else, known or not, gets PyTorch's standard operators.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from threading import local
from typing import Any, NoReturn, cast

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy
from torch.fx.proxy import TraceError

from ..._lod import LoD
from .private import Function, is_exporting, is_followed, never_compile_alone, outside_graphs
from .tensors import DTYPES, is_dense
from .watched import Watched

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
FOLLOWED = "a tracer, a transform or a tensor subclass"  # a reason, for a profile
is_compiling = torch.compiler.is_dynamo_compiling


class _ThisThread(local):
    # While it is set, `torch.lstm` and the like are PyTorch's own even under `cyops.enable`.
    wants_standard_gradients = False


this_thread = _ThisThread()


def has_stand_in(values: Iterable[Any]) -> bool:
    """Whether one of them, such as a fake or sharded tensor, gives operators its own meaning."""
    for value in values:
        if value is None or type(value) in PLAIN_TENSORS or isinstance(value, Watched):
            continue
        if isinstance(value, Proxy) or (isinstance(value, Tensor) and not value.is_nested):
            return True
        if isinstance(value, (tuple, list)) and has_stand_in(value):
            return True
    return False


def needs_standard_operators(values: Iterable[Any]) -> bool:
    """Whether something follows this call that must see more than the kernels' results."""
    return is_followed() or has_stand_in(values)


def obstacle(first: Any, values: Iterable[Any]) -> str | None:
    """Why a library's call on these values must run its own code, in words for a profile.

    `first` is the tensor that gives the call its dtype and device.
    """
    if is_followed() or has_stand_in((first, *values)):
        return FOLLOWED
    if not is_dense(first, DTYPES):
        return f"{str(first.dtype).removeprefix('torch.')} on {first.device.type}"
    if not is_compiling() and this_thread.wants_standard_gradients:
        return "second derivatives"
    return None


def are_readable(values: Iterable[Any]) -> bool:
    """Whether Python may read these tensors and branch on their numbers, as nothing follows it."""
    return not (is_compiling() or needs_standard_operators(values))


def graph_takes_any_length() -> bool:
    """Whether the graph being made must serve longer sequences too, which rules out a loop."""
    return torch.jit.is_tracing()


def run_standard(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function of standard operators. If a tracer makes it fail, the error says why."""
    if is_compiling() or not needs_standard_operators(arguments):
        return function(*arguments)
    try:
        return function(*arguments)
    except (RuntimeError, TraceError) as error:
        raise RuntimeError(
            f"cyops.torch.{name} runs PyTorch's own operators under a tracer or transform, as "
            f"modules do after cyops.torch.revert, and they refused: {error}"
        ) from error


def by_compiler(in_graph: Callable[..., Any], eagerly: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a recurrent module's `forward`, which calls `in_graph` under Dynamo, or else `eagerly`.

    Both take the module, input, hx and lengths. Dynamo gives up on a frame that holds such a module
    unless `allow_rnn` is set, so the choice must be made in that very frame.
    """
    outside_graphs(eagerly)

    def forward(self: Any, input: Any, hx: Any = None, *_: Any, lengths: Any = None) -> Any:
        """Runs the module over a batch of sequences, as `torch.nn` does.

        Parameters
        ----------
        input : Tensor or PackedSequence
            A padded tensor is (steps, batch, input_size), or (batch, steps, input_size) with
            `batch_first`. A single sequence is (steps, input_size).
        hx : Tensor or pair of Tensors, optional
            The initial state, (layers * directions, batch, size), or for an LSTM the pair (h, c).
            It is zeros by default.
        lengths : list of int or Tensor, optional
            The length of each sequence of a padded input, whose padding must lie behind it. The
            results are those of packing, running and padding again, and no padding is computed.
            A sequence of length 0 keeps its initial state.

        Returns
        -------
        output : Tensor or PackedSequence
            The last layer's output at each step, in the form of `input`.
        state : Tensor or pair of Tensors
            The final state, in the form of `hx`.
        """
        lengths = given_lengths(_, lengths, "input and hx")
        if is_compiling():
            return in_graph(self, input, hx, lengths)
        return eagerly(self, input, hx, lengths)

    return forward


def given_lengths(extra: Any, lengths: Any, positional: str) -> Any:
    """The `lengths` of a call of `forward`, whose surplus positional arguments are `extra`.

    Those are an error, except that the tracing exporter of `torch.onnx` passes even a keyword-only
    argument by position.
    """
    if type(extra) is not tuple:  # a proxy, if the module is torch.fx's root; torch.nn refuses it
        return None
    if not extra:
        return lengths
    if len(extra) > 1 or not torch.jit.is_tracing():
        raise TypeError(f"forward takes only {positional} by position; pass lengths by its name")
    return extra[0]


def refuse_export(message: str) -> None:
    if is_exporting():
        raise RuntimeError(message)


def refuse_recording(message: str, values: Iterable[Any]) -> None:
    """Raises if a graph is being recorded. It would keep a result that is no tensor constant."""
    if (is_followed() and _is_recorded()) or _fx_tracer(values) is not None:
        raise RuntimeError(message)


def _is_recorded() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # which is slow to import

    return torch.jit.is_tracing() or get_proxy_mode() is not None


def _fx_tracer(values: Iterable[Any]) -> Any:
    """The tracer of `torch.fx.symbolic_trace`, if one of the values comes from it."""
    for value in values:
        if type(value) is Tensor:
            continue
        if isinstance(value, Proxy):
            return value.tracer
        if isinstance(value, (tuple, list)):
            tracer = _fx_tracer(value)
            if tracer is not None:
                return tracer
    return None


def _fx_argument(value: Any) -> Any:
    value = value.lengths if isinstance(value, LoD) else value
    return value.tolist() if isinstance(value, np.ndarray) else value


def _refuse_scripting(advice: str = "use torch.jit.trace or torch.export") -> NoReturn:
    raise RuntimeError(f"cyops.torch cannot be scripted; {advice}")


def leaf_function(function: Function) -> Function:
    """Makes a public function one node to `torch.fx`, and refuses scripting with advice."""

    @wraps(function)
    def leaf(*args: Any, **kwargs: Any) -> Any:
        tracer = _fx_tracer((*args, *kwargs.values()))
        if tracer is None:
            return function(*args, **kwargs)
        keywords = {name: _fx_argument(value) for name, value in kwargs.items()}
        return tracer.create_proxy("call_function", leaf, (*map(_fx_argument, args),), keywords)

    vars(leaf)["__prepare_scriptable__"] = _refuse_scripting
    return cast(Function, leaf)


class Leaf(torch.nn.Module):
    """A module that is one node to `torch.fx`, which by itself treats only `torch.nn`'s so."""

    @never_compile_alone  # or Dynamo fails at `super()` on a recurrent module, in PyTorch 2.16
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tracer = _fx_tracer((*args, *kwargs.values()))
        if tracer is None:
            return super().__call__(*args, **kwargs)
        return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)

    def __prepare_scriptable__(self) -> NoReturn:
        if isinstance(self, (torch.nn.RNNBase, torch.nn.CTCLoss, torch.nn.Linear)):
            _refuse_scripting("use torch.nn's class, which cyops.torch.revert gives back")
        _refuse_scripting()
