"""torch.nn's recurrent modules with another `forward`, which raises the same types of error."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._checks import warn
from .._bridge.operator import Call, is_training
from .._bridge.private import flat_weights
from .._bridge.tensors import checked
from .._bridge.tracing import Leaf, are_readable, by_compiler, run_standard
from .arguments import (
    checked_data,
    dropout_of,
    indices_of,
    may_round,
    module_results,
    options_of,
    state_parts,
)
from .batch import Indices, Options
from .frame import run_module_frame
from .operator import RECURRENCE
from .standard import run_masked, run_packed

# The methods that torch.nn's `forward` calls, and ours does not.
_HELPERS = (
    "check_forward_args", "check_hidden_size", "check_input", "get_expected_cell_size",
    "get_expected_hidden_size", "permute_hidden", "_update_flat_weights",
)  # fmt: skip

_Runner = Callable[[Call], Sequence[Tensor]]


def _run_with_dropout(run: _Runner, call: Call, first_weight: int, rate: float) -> list[Tensor]:
    """Runs each layer as a call of its own, with PyTorch's dropout between them."""
    x, *state = call.inputs[:first_weight]
    options, weights = call.options, call.inputs[first_weight:]
    directions, count = 2 if options.bidirectional else 1, len(weights) // options.layers
    cells = options.layers * directions
    for part in state:
        if part.shape[:1] != (cells,):
            raise RuntimeError(f"hx must have shape ({cells}, ...), got {tuple(part.shape)}")
    # PyTorch draws its masks time first. Doing so too makes a seed give the same ones.
    transposed = options.batch_first and x.ndim == 3
    x = x.transpose(0, 1) if transposed else x
    finals = []
    for layer in range(options.layers):
        if layer:
            x = torch.dropout(x, rate, True)
        own_state = [part[layer * directions : (layer + 1) * directions] for part in state]
        own_weights = weights[layer * count : (layer + 1) * count]
        own_options = options._replace(
            batch_first=False, first_layer=layer, layers=1, later_layers=options.layers - layer - 1
        )
        x, *final = run(Call([x, *own_state, *own_weights], call.indices, own_options))
        finals.append(final)
    y = x.transpose(0, 1) if transposed else x
    return [y, *[torch.cat(parts) for parts in zip(*finals, strict=True)]]


def _run_layers(run: _Runner, call: Call, first_weight: int, dropout: float) -> Sequence[Tensor]:
    if dropout > 0 and call.options.layers > 1:
        return _run_with_dropout(run, call, first_weight, dropout)
    return run(call)


def run_on_kernels(
    data: list[Tensor], weights: list[Tensor], indices: Indices, options: Options, dropout: float
) -> Sequence[Tensor]:
    """Returns y and the parts of the final state. `data` has x and the initial state, checked."""
    if is_training(data + weights):
        # torch.nn does not save the tensors that are copied here, so a program may change them
        # before the backward pass.
        x, *state = data
        if not all([w.requires_grad for w in weights]):
            data = [part.clone() for part in data]
        elif not (x.transpose(0, 1) if options.batch_first and x.ndim == 3 else x).is_contiguous():
            data = [x.clone(memory_format=torch.contiguous_format), *state]
    return _run_layers(RECURRENCE.run, Call(data + weights, indices, options), len(data), dropout)


def overridden_helpers(kind: type) -> list[str]:
    """The names of the helpers that a subclass overrides. Only torch.nn's `forward` calls them."""
    added = [base for base in kind.__mro__ if base.__module__ != torch.nn.RNNBase.__module__]
    return [name for name in _HELPERS if any(name in vars(base) for base in added)]


def needs_own_forward(module: "OnKernels") -> bool:
    """Whether the module overrides a helper, so that torch.nn's `forward` must run.

    `permute_hidden` can change the results, so it also counts if it is set on the instance.
    """
    return module._cyops_overrides_helpers or "permute_hidden" in module.__dict__


def _hand_over(module: Any, sequences: Any, hx: Any, lengths: Any, weights: Any) -> Any:
    """Runs a module's call on PyTorch's own operators."""
    own_forward = super(OnKernels, module).forward
    if lengths is None:
        return own_forward(sequences, hx)
    indices, state = indices_of(sequences, lengths), state_parts(module.mode, hx)
    if are_readable((sequences, hx, lengths)) and sequences.numel() and not sequences.is_meta:
        return module_results(sequences, run_packed(module, own_forward, sequences, hx, lengths))
    if state:
        module.check_forward_args(sequences, hx, None)
        state = state_parts(module.mode, module.permute_hidden(hx, None))
    else:
        module.check_input(sequences, None)
    inputs = [sequences, *state, *_computed(module, weights)]
    call = Call(inputs, indices, Options(*options_of(module, hx)))
    results = _run_layers(run_masked, call, 1 + len(state), dropout_of(module))
    y, final = module_results(sequences, results)
    return y, module.permute_hidden(final, None)


def _computed(module: Any, weights: dict[str, Any]) -> list[Any]:
    return [getattr(module, name) if w is None else w for name, w in weights.items()]


def _forward(module: Any, sequences: Any, hx: Any, lengths: Any, named: Any, options: Any) -> Any:
    """Runs any call of a module. `named` is its `flat_weights`, and `options` its `options_of`."""
    arguments, weights = (sequences, hx, lengths), [*named.values()]
    is_served = not needs_own_forward(module)
    if is_served and any([w is None for w in weights]):
        # Computing a weight may draw random numbers, so it is left to PyTorch if the call is.
        is_served = RECURRENCE.takes(next(module.parameters(), None), arguments)
        weights = _computed(module, named) if is_served else weights
    if not (is_served and RECURRENCE.takes(weights[0], (*arguments, *weights))):
        return run_standard(module.mode.partition("_")[0], _hand_over, module, *arguments, named)

    weights = [*map(checked, named, weights)]
    data = checked_data(module.mode, sequences, hx, weights[0].dtype)
    indices = indices_of(sequences, lengths)
    results = run_on_kernels(data, weights, indices, Options(*options), dropout_of(module))
    return module_results(sequences, results)


def _forward_in_graph(module: Any, sequences: Any, hx: Any, lengths: Any) -> tuple[Any, Any]:
    return _forward(module, sequences, hx, lengths, flat_weights(module), options_of(module, hx))


def _forward_eagerly(module: Any, sequences: Any, hx: Any, lengths: Any) -> tuple[Any, Any]:
    weights, options = flat_weights(module), options_of(module, hx)
    is_plain = lengths is None and not (dropout_of(module) or needs_own_forward(module))
    results = is_plain and run_module_frame(options, sequences, hx, [*weights.values()])
    return results or _forward(module, sequences, hx, lengths, weights, options)


class OnKernels(Leaf, torch.nn.RNNBase):
    """The base of our LSTM, GRU and RNN.

    A library's subclass may stand in front of it. To keep their names apart, our helpers are
    functions or have our prefix.
    """

    _cyops_overrides_helpers = False
    _cyops_may_round = None  # on the class, as torch.compile does not guard a missing attribute

    forward = by_compiler(_forward_in_graph, _forward_eagerly)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, cyops={self._cyops_precision()}"

    def _cyops_precision(self) -> str:
        return "int16" if may_round(self) else "float"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        names = overridden_helpers(cls)
        # `convert` has its own warning for the classes that it makes.
        if names and not cls._cyops_overrides_helpers and cls.__module__ != "cyops.torch":
            warn(f"{cls.__name__} runs on PyTorch's own code, as it overrides {', '.join(names)}")
        cls._cyops_overrides_helpers = bool(names)


class LSTM(OnKernels, torch.nn.LSTM):
    """A `torch.nn.LSTM` that runs and trains on cyops.

    It is a subclass with the same constructor, parameters, `state_dict`, inputs and results. Its
    `forward` also takes the `lengths` of padded sequences. It handles packed, padded and unbatched
    input, dropout, projection, parametrisations, checkpointing and pickling. It reads its weights
    anew in every call, and leaves your tensors as they were.

    Parameters
    ----------
    input_size, hidden_size : int
        The number of features of the input, and of the state.
    num_layers, bias, batch_first, dropout, bidirectional, proj_size, device, dtype : optional
        As in `torch.nn.LSTM`.

    Notes
    -----
    These notes hold for `GRU` and `RNN` too.

    **Autocast.** Under CPU autocast, a large call rounds the factors of its products to 16 bits,
    and all else runs in float32. Half precision is widened, and the results are float32. float64
    input to a float32 module is narrowed, with a warning.

    **Tracers and transforms.** These get PyTorch's own operators, so what those lack is a
    `RuntimeError`: `vmap`, FX's `symbolic_trace` with the module as its root, and forward-mode
    differentiation of a float32 LSTM on oneDNN. If `lengths` is a tensor, it stays an input of the
    graph, which then computes the padding too. A `TorchFunctionMode`, such as
    `with torch.device(...)`, does not stop the kernels, so it sees no call of `torch.lstm`.

    PyTorch 2.7 traces less. Its `torch.export` needs `strict=False`, and the module must not be
    the root. A `PackedSequence` or dropout breaks its compiled graphs.

    **Memory.** These rules also hold for the other modules and functions that run the kernels.

    - If you set a parameter's `.data` during a call, or between the forward and the backward pass,
      both passes use the numbers that the call began with. Under `torch.compile`, the backward pass
      uses the new numbers.
    - Another thread must not resize a tensor during a call, as with PyTorch's own operators.
    - NumPy owns the memory of results and gradients, so growing one with `resize_` raises
      `RuntimeError`. Clone it first.

    Examples
    --------
    >>> import torch
    >>> import cyops.torch
    >>> y, (h, c) = cyops.torch.LSTM(8, 16)(torch.randn(9, 3, 8), lengths=[5, 9, 2])
    >>> y.shape, h.shape
    (torch.Size([9, 3, 16]), torch.Size([1, 3, 16]))
    """


class GRU(OnKernels, torch.nn.GRU):
    """A `torch.nn.GRU` that runs and trains on cyops.

    All that `cyops.torch.LSTM` says holds for it too.

    Parameters
    ----------
    input_size, hidden_size : int
        The number of features of the input, and of the state.
    num_layers, bias, batch_first, dropout, bidirectional, device, dtype : optional
        As in `torch.nn.GRU`.

    Examples
    --------
    >>> import torch
    >>> import cyops.torch
    >>> y, h = cyops.torch.GRU(8, 16, bidirectional=True)(torch.randn(9, 3, 8))
    >>> y.shape, h.shape
    (torch.Size([9, 3, 32]), torch.Size([2, 3, 16]))
    """


class RNN(OnKernels, torch.nn.RNN):
    """A `torch.nn.RNN` that runs and trains on cyops.

    All that `cyops.torch.LSTM` says holds for it too.

    Parameters
    ----------
    input_size, hidden_size : int
        The number of features of the input, and of the state.
    num_layers, nonlinearity, bias, batch_first, dropout, bidirectional, device, dtype : optional
        As in `torch.nn.RNN`.

    Examples
    --------
    >>> import torch
    >>> import cyops.torch
    >>> y, h = cyops.torch.RNN(8, 16, nonlinearity="relu")(torch.randn(9, 8))
    >>> y.shape, h.shape
    (torch.Size([9, 16]), torch.Size([1, 16]))
    """
