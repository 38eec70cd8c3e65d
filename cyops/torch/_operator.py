"""A pair of kernels as a node of autograd's graph, and as operators for `torch.compile`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._checks import Array
from ._tensors import as_tensor, copies
from ._tracing import needs_standard_operators

_ARGUMENTS = "Tensor[] inputs, Tensor?[] indices, SymInt[] options"
_form = attrgetter("shape", "dtype")


class Call(NamedTuple):
    inputs: Sequence[Tensor]  # differentiable; checked, and of one dtype
    indices: Sequence[Any]  # lengths and labels, unchecked; the kernels get copies, not tensors
    options: Sequence[int]


class Operator(ABC):
    """Outputs are the results and then a memo: what `forward` leaves for `backward`."""

    has_second_derivative = True

    def __init__(self, name: str) -> None:
        self.name = name
        self._forward_op = torch.library.custom_op(
            f"cyops::{name}",
            lambda *arguments: self._compiled_forward(*arguments),
            mutates_args=(),
            schema=f"({_ARGUMENTS}, bool training) -> Tensor[]",
        )
        self._forward_op.register_fake(
            lambda inputs, indices, options, training: self.fake(
                Call(inputs, indices, options), training
            )
        )
        self._forward_op.register_autograd(self._differentiate, setup_context=self._save)
        self._backward_op = torch.library.custom_op(
            f"cyops::{name}_backward",
            lambda *arguments: self._compiled_backward(*arguments),
            mutates_args=(),
            schema=f"({_ARGUMENTS}, Tensor memo, Tensor?[] upstream, bool[] needed) -> Tensor[]",
        )
        self._backward_op.register_fake(
            lambda inputs, *rest: [
                x.new_empty(x.shape) for x, need in zip(inputs, rest[-1], strict=True) if need
            ]
        )

    @abstractmethod
    def forward(self, call: Call, training: bool) -> list[Array]:
        """The outputs, new and contiguous. There is a memo only if `training`."""

    @abstractmethod
    def backward(
        self, call: Call, memo: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Any]:
        """An array for each `needed` input. Of several `upstream`, some may be None."""

    @abstractmethod
    def fake(self, call: Call, training: bool) -> list[Tensor]:
        """Tensors with the shapes and dtypes of the outputs."""

    @abstractmethod
    def standard(self, call: Call) -> Sequence[Tensor]:
        """The results, from PyTorch's standard operators."""

    def run(self, inputs: list[Tensor], indices: list[Any], options: list[int]) -> Sequence[Tensor]:
        """The results, from the kernels. In eager calls a `torch.library` operator is too slow."""
        training = is_training(inputs)
        if torch.compiler.is_dynamo_compiling():
            outputs = self._forward_op(inputs, [as_tensor(i) for i in indices], options, training)
            return outputs[:-1] if training else outputs
        return self._run_eagerly(inputs, indices, options, training)

    @torch.compiler.disable  # Dynamo would take up the calls inside a frame that it had given up
    def _run_eagerly(
        self, inputs: list[Tensor], indices: list[Any], options: list[int], training: bool
    ) -> Sequence[Tensor]:
        if indices:
            indices = copies(indices)  # the caller may reuse its own before the backward pass
        if training:
            return Kernels.apply((self, self.outputs, indices, options), *inputs)
        return self.outputs(Call(inputs, indices, options), False)

    def outputs(self, call: Call, training: bool) -> list[Tensor]:
        return [*map(torch.from_numpy, self.forward(call, training))]

    def gradients(
        self, call: Call, memo: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> list[Tensor]:
        """Those that are `needed`, from the kernels."""
        arrays = self.backward(call, memo, upstream, needed)
        return [*map(torch.from_numpy, compress(arrays, needed))]

    def standard_gradients(
        self, call: Call, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor]:
        """The same from standard operators, for a backward pass that is traced or transformed."""
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            inputs = [x.view_as(x) for x in call.inputs]  # one tensor may be several inputs
            results = self.standard(call._replace(inputs=inputs))
        used = [index for index, gradient in enumerate(upstream) if gradient is not None]
        gradients = torch.autograd.grad(
            [results[index] for index in used],
            [x for x, need in zip(inputs, needed, strict=True) if need],
            [upstream[index] for index in used],
            create_graph=create_graph,
            allow_unused=True,
        )
        if not self.has_second_derivative and gradients[0].requires_grad:
            gradients[0].register_hook(self._refuse_second_derivative)
        return gradients

    def _refuse_second_derivative(self, _: Tensor) -> NoReturn:
        raise RuntimeError(
            f"cyops.torch.{self.name} has no second derivatives, nor has PyTorch's own, "
            f"which cyops.torch.revert gives back"
        )

    def _compiled_forward(self, inputs: Any, indices: Any, options: Any, training: bool) -> Any:
        return self.outputs(Call(inputs, copies(indices), options), training)

    def _compiled_backward(self, inputs: Any, indices: Any, options: Any, *rest: Any) -> Any:
        return self.gradients(Call(inputs, copies(indices), options), *rest)

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        differentiable, indices, ctx.options, _ = inputs
        ctx.count = len(differentiable)
        ctx.save_for_backward(output[-1], *differentiable, *indices)

    def _differentiate(self, ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
        memo, *saved = ctx.saved_tensors
        call = Call(saved[: ctx.count], saved[ctx.count :], ctx.options)
        needed, *others = ctx.needs_input_grad
        if torch.is_grad_enabled():
            gradients = self.standard_gradients(call, upstream[:-1], needed)
        else:
            gradients = self._backward_op(*call, memo, upstream[:-1], needed)
        nothing = [[None] * len(other) if isinstance(other, list) else None for other in others]
        return _spread(gradients, needed), *nothing


def is_training(inputs: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for x in inputs:
            if x.requires_grad:
                return True
    return False


def _spread(gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if need else None for need in needed]


class Kernels(torch.autograd.Function):
    """The eager node. A job's `outputs` is its operator's, or a quicker way to the same."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Operator, Any, Any, Any], *inputs: Tensor) -> Any:
        operator, outputs, indices, options = job
        *results, memo = outputs(Call(inputs, indices, options), True)
        ctx.job = operator, indices, options, [*map(_form, inputs)]
        ctx.save_for_backward(memo, *inputs)
        ctx.set_materialize_grads(len(results) == 1)
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        memo, *inputs = ctx.saved_tensors  # raises if one was freed or edited in place
        operator, indices, options, forms = ctx.job
        if [*map(_form, inputs)] != forms:  # autograd overlooks `x.data = ...`
            raise RuntimeError(
                "an input or weight of cyops.torch has changed its shape or dtype since the "
                "forward pass"
            )
        call, needed = Call(inputs, indices, options), ctx.needs_input_grad[1:]
        # In a backward pass, gradients are enabled only by create_graph=True.
        if torch.is_grad_enabled() or needs_standard_operators(upstream):
            gradients = operator.standard_gradients(call, upstream, needed)
        else:
            gradients = operator.gradients(call, memo, upstream, needed)
        return None, *_spread(gradients, needed)
