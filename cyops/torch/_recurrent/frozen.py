"""A recurrent module whose weights are packed into a layer of cyops, and again if they change."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils.rnn import PackedSequence

from ..._checks import warn
from ..._layers import recurrent
from ..._layers.layer import RecurrentLayer
from ..._recurrent.spec import Spec
from .._bridge.operator import Call, is_training
from .._bridge.private import flat_weights, marks_of, stored_weights, with_weights
from .._bridge.tensors import DTYPES, adopt_thread_limit, copies, copy, is_dense
from .._bridge.tracing import are_readable, by_compiler
from .._bridge.watched import Watched, unwatch, watch
from .arguments import checked_data, drops_out, indices_of, module_results, options_of
from .batch import Indices, Options, h_and_c, model_of, x_and_batch
from .frame import run_frame
from .modules import OnKernels, needs_own_forward


class Packed(NamedTuple):
    """A layer, and what shows whether it is still that of its module."""

    layer: RecurrentLayer
    spec: Spec  # of the module's options
    weights: dict[str, Any]  # held, so that no other tensor gets the identity of one
    marks: list[Any]
    dtype: torch.dtype  # the module's; the layer is float32


def _spec_of(module: torch.nn.RNNBase) -> Spec:
    return model_of(Options(*options_of(module, None))).spec


def quantized_layer(module: torch.nn.RNNBase, path: str, formats: dict[str, Any]) -> RecurrentLayer:
    """Of the weights as they are now. `formats` has its `weight_dtype` and `input_dtype`."""
    weights = flat_weights(module)
    for name, weight in weights.items():
        if not isinstance(weight, Parameter):
            raise ValueError(
                f"{path} must have plain parameters, got computed weights; make them plain with "
                f"parametrize.remove_parametrizations, prune.remove or the like"
            )
        if not is_dense(weight, DTYPES):
            got = f"{weight.dtype} on {weight.device}"
            raise ValueError(f"{path}.{name} must be float32 or float64 on the CPU, got {got}")
    spec, arrays = _spec_of(module), {name: copy(weight) for name, weight in weights.items()}
    try:
        return getattr(recurrent, spec.kind)._from_weights(spec.config() | formats, arrays)
    except ValueError as error:
        raise ValueError(f"in {path}, {error}") from error


def _watching(module: torch.nn.RNNBase, layer: RecurrentLayer, weights: dict[str, Any]) -> Packed:
    for weight in weights.values():
        watch(weight)
    marks, _ = marks_of(weights.values(), Watched)
    return Packed(layer, _spec_of(module), weights, marks, weights["weight_ih_l0"].dtype)


def freeze(module: torch.nn.RNNBase, layer: RecurrentLayer, tied: Collection[str]) -> None:
    """All but the change of class. `tied` names the weights that other modules use as floats."""
    packed = _watching(module, layer, flat_weights(module))
    vars(module).update(_cyops_packed=packed, _cyops_tied=[*tied])


def thaw(module: "Frozen") -> None:
    """The inverse of `freeze`."""
    for weight in [*module._cyops_packed.weights.values(), *stored_weights(module).values()]:
        unwatch(weight)
    del module._cyops_packed, module._cyops_tied


def _refusal(what: str) -> RuntimeError:
    return RuntimeError(
        f"a module that cyops.torch.quantize has frozen {what}; cyops.torch.revert undoes that"
    )


def _current(module: "Frozen") -> tuple[Packed, bool]:
    """Its layer, packed anew if a weight has changed, and whether the weights want gradients."""
    packed, weights = module._cyops_packed, flat_weights(module)
    marks, want_gradients = marks_of(weights.values(), Watched)
    if marks == packed.marks:
        return packed, want_gradients
    formats = {name: packed.layer.config.get(name) for name in ("weight_dtype", "input_dtype")}
    # The marks are taken before the values, so a write from another thread shows in the next call.
    is_watchable = all([isinstance(weight, Parameter) for weight in weights.values()])
    packed = _watching(module, packed.layer, weights) if is_watchable else packed
    try:
        packed = packed._replace(layer=quantized_layer(module, "module", formats))
    except ValueError as error:
        raise _refusal(f"cannot pack the weights that it has now: {error}") from error
    vars(module)["_cyops_packed"] = packed
    return packed, is_training([*weights.values()])


class _Job(NamedTuple):
    layer: RecurrentLayer
    call: Call  # without weights

    def run(self) -> Sequence[Tensor]:
        stack, dtype = self.layer._stack, self.call.inputs[0].dtype
        inputs = [part.float() for part in self.call.inputs]
        x, batch = x_and_batch(self.call._replace(inputs=inputs))
        state = batch.state(inputs[1:], x.dtype)
        adopt_thread_limit()
        y = stack.forward(x, batch.layout, *h_and_c(state))
        return [torch.from_numpy(array).to(dtype) for array in (y, *state)]


class _DeadEnd(torch.autograd.Function):
    """Without a node, the module and all before it would silently get no gradient."""

    @staticmethod
    def forward(ctx: Any, job: _Job, *sources: Tensor) -> Any:
        return tuple(job.run())

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> NoReturn:
        raise _refusal(
            "has no backward pass: to train only what follows it, set its requires_grad_(False)"
        )


def _forward_eagerly(module: "Frozen", sequences: Any, hx: Any, lengths: Any) -> Any:
    if needs_own_forward(module):
        warn("a frozen module that overrides a helper of forward runs in floats, on PyTorch's code")
        return OnKernels.forward(module, sequences, hx, lengths=lengths)
    if not are_readable((sequences, hx, lengths)):
        raise _refusal("takes only plain tensors, not subclasses, and no tracer or transform")
    if drops_out(module):
        raise _refusal("has no dropout, so it needs eval()")
    (packed, want_gradients), options = _current(module), Options(*options_of(module, hx))
    if model_of(options).spec != packed.spec:  # on which the kernels rely
        raise _refusal("cannot change its sizes")
    is_plain = lengths is None and not want_gradients and packed.dtype is torch.float32
    if results := is_plain and run_frame(options, sequences, hx, [], packed.layer._stack):
        return results

    x = sequences.data if isinstance(sequences, PackedSequence) else sequences
    if isinstance(x, Tensor) and not x.is_cpu:
        raise _refusal(f"runs only on the CPU, got input on {x.device}")
    data = checked_data(module.mode, sequences, hx, packed.dtype)
    if any([part.dtype != packed.dtype for part in data]):
        got = ", ".join(str(part.dtype) for part in data[1:])
        raise RuntimeError(f"hx must have the input's dtype, {packed.dtype}, got {got}")
    indices = Indices._make(map(copies, indices_of(sequences, lengths)))
    job = _Job(packed.layer, Call(data, indices, options))
    if want_gradients or is_training(data):
        return module_results(sequences, _DeadEnd.apply(job, *data, *packed.weights.values()))
    return module_results(sequences, job.run())


def _refuse_graph(*_: Any) -> NoReturn:
    """`torch.compile` then breaks its graph here, if it may."""
    raise _refusal("cannot be part of a graph")


def _FrozenWeight(shape: tuple[int, ...], dtype: torch.dtype) -> Parameter:
    """What a pickle has for a weight. Its module fills it from the layer's integers."""
    return Parameter(torch.full(shape, torch.nan, dtype=dtype, device="cpu"))


class _StandIn:
    """A weight in a module's state: a copy takes its values, and a pickle leaves them out."""

    def __init__(self, weight: Parameter) -> None:
        self.weight = weight

    def __reduce__(self) -> Any:
        return _FrozenWeight, (tuple(self.weight.shape), self.weight.dtype)

    def __deepcopy__(self, memo: Any) -> "_StandIn":
        return _StandIn(deepcopy(self.weight, memo))


# By the identity of their weights, while a pickler holds them, so that ties hold.
_stand_ins: WeakValueDictionary[int, _StandIn] = WeakValueDictionary()


class Frozen(OnKernels):
    _cyops_packed: Packed
    _cyops_tied: list[str]

    forward = by_compiler(_refuse_graph, _forward_eagerly)

    def extra_repr(self) -> str:
        dtype = self._cyops_packed.layer.config.get("weight_dtype", "float32")
        return f"{super().extra_repr()}, frozen={dtype}"

    def __getstate__(self) -> dict[str, Any]:
        packed, _ = _current(self)
        stand_ins = {
            name: _stand_ins.setdefault(id(weight), _StandIn(weight))
            for name, weight in packed.weights.items()
            if name not in self._cyops_tied
        }
        state = with_weights(super().__getstate__(), stand_ins)
        del state["_cyops_packed"], state["_cyops_tied"]
        trained = [name for name, weight in packed.weights.items() if weight.requires_grad]
        own = {"layer": packed.layer, "stand_ins": stand_ins, "trained": trained}
        return state | {f"_cyops_{name}": value for name, value in own.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        layer, trained = state.pop("_cyops_layer"), state.pop("_cyops_trained")
        weights = state.pop("_cyops_stand_ins")
        values = layer.state_dict()
        for name, weight in weights.items():
            if type(weight) is Parameter:  # from a pickle, and not yet filled by another module
                weight.data = torch.from_numpy(values[name]).to(weight.dtype)
                weight.requires_grad_(name in trained)
        copied = {name: w.weight for name, w in weights.items() if isinstance(w, _StandIn)}
        super().__setstate__(with_weights(state, copied))
        packed = _watching(self, layer, stored_weights(self) | weights | copied)
        tied = [name for name in values if name not in weights]
        vars(self).update(_cyops_packed=packed, _cyops_tied=tied)
