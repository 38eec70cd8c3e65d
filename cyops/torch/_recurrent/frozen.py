"""A recurrent module as a shell round a layer of cyops, whose weights are packed once."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..._layers import recurrent
from ..._layers.layer import RecurrentLayer
from .._bridge.operator import Call, is_training
from .._bridge.private import flat_weights, set_weights, stored_weights, take_other_weights
from .._bridge.tensors import copies, copy
from .._bridge.tracing import needs_standard_operators
from .arguments import (
    checked_data,
    drops_out,
    given_lengths,
    indices_of,
    module_results,
    options_of,
)
from .frozen_weight import _FrozenWeight
from .modules import OnKernels
from .operator import Options, h_and_c, x_and_batch


def packed_layer(module: torch.nn.RNNBase, dtype: str, input_dtype: Any) -> RecurrentLayer:
    """Of the module's weights as they are now."""
    options = Options(*options_of(module, None))
    kind, _, nonlinearity = options.mode.partition("_")
    config: dict[str, Any] = {"nonlinearity": nonlinearity} if nonlinearity else {}
    config |= {"proj_size": options.proj_size} if options.proj_size else {}
    config |= {"weight_dtype": dtype, "input_dtype": input_dtype} if dtype != "float32" else {}
    config |= {"input_size": options.input_size, "hidden_size": options.hidden_size}
    config |= {"num_layers": options.layers, "bidirectional": options.bidirectional}
    weights = _dequantised(module) if isinstance(module, Frozen) else stored_weights(module)
    arrays = {name: copy(weight) for name, weight in weights.items()}
    return getattr(recurrent, kind)._from_weights(config | {"bias": options.bias}, arrays)


def freeze(module: torch.nn.RNNBase, layer: RecurrentLayer) -> None:
    """All but the change of class."""
    weights = stored_weights(module)
    stand_ins: dict[str, Any] = {n: _FrozenWeight(w.shape, w.dtype) for n, w in weights.items()}
    trained = [name for name, weight in weights.items() if weight.requires_grad]
    set_weights(module, stand_ins)
    vars(module).setdefault("_cyops_trained", trained)
    vars(module).update(_cyops_layer=layer, _cyops_stand_ins=stand_ins)


def thaw(module: "Frozen") -> None:
    """The inverse of `freeze`."""
    set_weights(module, _dequantised(module))
    del module._cyops_layer, module._cyops_stand_ins, module._cyops_trained


def _dequantised(module: "Frozen") -> dict[str, Any]:
    """New parameters. One that the user has put in the place of a stand-in is kept."""
    weights = stored_weights(module)
    with torch.inference_mode(False):
        for name, array in module._cyops_layer.state_dict().items():
            if weights[name] is module._cyops_stand_ins[name]:
                values = torch.from_numpy(array).to(weights[name].dtype)
                weights[name] = torch.nn.Parameter(values, name in module._cyops_trained)
    return {name: weight for name, weight in weights.items() if weight is not None}


def _twin(module: "Frozen", weights: dict[str, Any]) -> Any:
    """The module with other weights, for torch.nn to work on while other threads call this one."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    set_weights(twin, weights)
    return twin


def _refusal(what: str) -> RuntimeError:
    return RuntimeError(
        f"a module that cyops.torch.quantize has frozen {what}; cyops.torch.revert undoes that"
    )


class _Job(NamedTuple):
    layer: RecurrentLayer
    call: Call  # without weights

    def run(self) -> Sequence[Tensor]:
        """The layer is float32, even in a float64 module."""
        stack, dtype = self.layer._stack, self.call.inputs[0].dtype
        inputs = [part.float() for part in self.call.inputs]
        x, batch = x_and_batch(self.call._replace(inputs=inputs))
        state = batch.state(inputs[1:], x.dtype)
        y = stack.forward(x, batch.layout, *h_and_c(state))
        return [torch.from_numpy(array).to(dtype) for array in (y, *state)]


class _DeadEnd(torch.autograd.Function):
    """Without a node, the parts of a model before the module would silently get no gradient."""

    @staticmethod
    def forward(ctx: Any, job: _Job, *sources: Tensor) -> Any:
        return tuple(job.run())

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> NoReturn:
        raise _refusal("has no backward pass")


def _fits_layer(options: Options, spec: Any) -> bool:
    """The kernels rely on this."""
    mode = spec.kind + f"_{spec.nonlinearity.upper()}" * (spec.kind == "RNN")
    sizes = (spec.input_size, spec.hidden_size, spec.proj_size, spec.bias, spec.bidirectional)
    return (*options[:6], options.layers) == (mode, *sizes, spec.num_layers)


@torch.compiler.disable
def _forward_eagerly(module: "Frozen", sequences: Any, hx: Any, lengths: Any) -> tuple[Any, Any]:
    layer, stand_ins = module._cyops_layer, module._cyops_stand_ins
    options = Options(*options_of(module, hx))
    if needs_standard_operators((sequences, hx, lengths)):
        raise _refusal("takes only plain tensors, not subclasses, and no tracer or transform")
    if any([w is not stand_ins[name] for name, w in flat_weights(module).items()]):
        raise _refusal("takes new weights only through load_state_dict")
    if not _fits_layer(options, layer._spec):
        raise _refusal("cannot change its sizes")
    if drops_out(module):
        raise _refusal("has no dropout, so it needs eval()")
    x = sequences.data if isinstance(sequences, PackedSequence) else sequences
    if isinstance(x, Tensor) and not x.is_cpu:
        raise _refusal(f"runs only on the CPU, got input on {x.device}")
    data = checked_data(module.mode, sequences, hx, stand_ins["weight_ih_l0"].dtype)
    if any([part.dtype != data[0].dtype for part in data]):
        got = ", ".join(str(part.dtype) for part in data[1:])
        raise RuntimeError(f"hx must have the input's dtype, {data[0].dtype}, got {got}")
    job = _Job(layer, Call(data, copies(indices_of(sequences, lengths)), options))
    return module_results(sequences, _DeadEnd.apply(job, *data) if is_training(data) else job.run())


class Frozen(OnKernels):
    """Pickles hold these attributes."""

    _cyops_layer: RecurrentLayer
    _cyops_stand_ins: dict[str, _FrozenWeight]
    _cyops_trained: list[str]  # the weights that required gradients

    def forward(self, input: Any, hx: Any = None, *_: Any, lengths: Any = None) -> tuple[Any, Any]:
        if torch.compiler.is_dynamo_compiling():  # which then breaks its graph here, if it may
            raise _refusal("cannot be part of a graph")
        return _forward_eagerly(self, input, hx, given_lengths(_, lengths))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, frozen={self._cyops_layer._spec.weight_dtype or 'float32'}"

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """A move is refused before torch.nn has begun it."""
        weight = self._cyops_stand_ins["weight_ih_l0"]
        if fn(weight) is not weight:
            raise _refusal("keeps its weights, and their dtype and device")
        twin = _twin(self, dict.fromkeys(self._cyops_stand_ins))  # a subclass may have more to move
        super(Frozen, twin)._apply(fn, recurse)
        take_other_weights(self, twin)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: w.detach() for name, w in _dequantised(self).items()})

    def _load_from_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        """PyTorch's own code loads float weights, with its checks, and the layer takes those."""
        twin = _twin(self, _dequantised(self))
        super(Frozen, twin)._load_from_state_dict(*arguments, **keywords)
        self._cyops_layer.load_state_dict(stored_weights(twin))
        take_other_weights(self, twin)
