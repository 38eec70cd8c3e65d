"""A module's weights, packed into a layer of cyops, and packed again if they change."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import Parameter

from ..._dense.spec import linear_spec
from ..._layers import recurrent
from ..._layers.linear import Linear
from ..._process.report import open_reports, record
from .._bridge.operator import is_training
from .._bridge.private import flat_weights, marks_of, stored_weights, with_weights
from .._bridge.tensors import DTYPES, copy, is_dense
from .._bridge.tracing import Leaf
from .._bridge.watched import Watched, unwatch, watch
from .._recurrent.arguments import options_of
from .._recurrent.batch import Options, model_of

NOT_PLAIN = "takes only plain tensors, not subclasses, and no tracer or transform"


class Packed(NamedTuple):
    """A layer, and what shows whether it is still that of its module."""

    layer: Any  # a recurrent layer or a Linear
    spec: Any  # of the module's options
    weights: dict[str, Any]  # held, so that no other tensor gets the identity of one
    marks: list[Any]
    dtype: torch.dtype  # the module's; the layer is float32

    @property
    def precision(self) -> str:
        return f"frozen {self.layer._spec.weight_dtype or 'float32'}"

    def report(self, label: str, start: float) -> None:
        if open_reports:
            record(label, True, self.precision, start)


def _spec_of(module: Any) -> Any:
    if isinstance(module, torch.nn.Linear):
        return linear_spec(*module.weight.shape[::-1], bias=module.bias is not None)
    return model_of(Options(*options_of(module, None))).spec


def quantized_layer(module: Any, path: str, formats: dict[str, Any]) -> Any:
    """A layer of cyops with the module's weights as they are now.

    `formats` has the layer's `weight_dtype` and `input_dtype`, and `path` names the module in
    errors.
    """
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
    kind = Linear if spec.kind == "Linear" else getattr(recurrent, spec.kind)
    formats = {name: value for name, value in formats.items() if name in spec._fields}
    try:
        return kind._from_weights(spec.config() | formats, arrays)
    except ValueError as error:
        raise ValueError(f"in {path}, {error}") from error


def _watching(module: Any, layer: Any, weights: dict[str, Any]) -> Packed:
    for weight in weights.values():
        watch(weight)
    marks, _ = marks_of(weights.values(), Watched)
    return Packed(layer, _spec_of(module), weights, marks, next(iter(weights.values())).dtype)


def freeze(module: Any, layer: Any, tied: Collection[str]) -> None:
    """Gives a module its packed layer, and watches its weights. The caller changes its class.

    `tied` names the weights that other modules use as floats.
    """
    packed = _watching(module, layer, flat_weights(module))
    vars(module).update(_cyops_packed=packed, _cyops_tied=[*tied])


def thaw(module: "Frozen") -> None:
    """The inverse of `freeze`."""
    for weight in [*module._cyops_packed.weights.values(), *stored_weights(module).values()]:
        unwatch(weight)
    del module._cyops_packed, module._cyops_tied


def refusal(what: str) -> RuntimeError:
    return RuntimeError(
        f"a module that cyops.torch.quantize has frozen {what}; cyops.torch.revert undoes that"
    )


def check_on_cpu(x: Any) -> None:
    if isinstance(x, Tensor) and not x.is_cpu:
        raise refusal(f"runs only on the CPU, got input on {x.device}")


def current(module: "Frozen") -> tuple[Packed, bool]:
    """The module's layer, packed anew if a weight changed, and whether weights want gradients."""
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
        raise refusal(f"cannot pack the weights that it has now: {error}") from error
    vars(module)["_cyops_packed"] = packed
    return packed, is_training([*weights.values()])


class _DeadEnd(torch.autograd.Function):
    """A node of autograd's graph whose backward pass raises an error.

    Without it, the module and all that comes before it would silently get no gradient.
    """

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Sequence[Tensor]], *sources: Tensor) -> Any:
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> NoReturn:
        raise refusal(
            "has no backward pass: to train only what follows it, set its requires_grad_(False)"
        )


def run_without_gradients(
    run: Callable[[], Sequence[Tensor]], data: list[Tensor], packed: Packed, want_gradients: bool
) -> Sequence[Tensor]:
    if want_gradients or is_training(data):
        return _DeadEnd.apply(run, *data, *packed.weights.values())
    return run()


def refuse_graph(*_: Any) -> NoReturn:
    """Raises an error, at which `torch.compile` breaks its graph if it may."""
    raise refusal("cannot be part of a graph")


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


class Frozen(Leaf):
    """The base that goes in front of a frozen module's class, and adds copying and pickling.

    Its subclasses add `forward`.
    """

    _cyops_packed: Packed
    _cyops_tied: list[str]

    def _cyops_precision(self) -> str:
        return self._cyops_packed.precision

    def __getstate__(self) -> dict[str, Any]:
        packed, _ = current(self)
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
