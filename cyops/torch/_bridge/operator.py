"""The one route from a call to the kernels, or else to PyTorch's standard operators.

The kernels run directly, as a node of autograd's graph, or as operators of `torch.compile`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import attrgetter
from time import perf_counter
from typing import Any, NamedTuple, NoReturn, get_type_hints

import torch
from torch import Tensor

from ..._checks import Array
from ..._process.report import open_reports, record
from .private import is_followed, outside_graphs
from .tensors import DTYPE_NAMES, adopt_thread_limit, as_tensor, copies, suits_kernels
from .tracing import PLAIN_TENSORS, needs_standard_operators, run_standard, this_thread

_form = attrgetter("shape", "dtype")


class Call(NamedTuple):
    """The arguments of an operator. It has its own named tuples for `indices` and `options`."""

    inputs: Sequence[Tensor]  # differentiable, and of one dtype
    indices: Any  # lengths and labels, unchecked; the kernels get copies, not tensors
    options: Any  # bool, int or str


class EagerOperator(ABC):
    """A computation that runs on the kernels, or on standard operators, and has gradients.

    Its *outputs* are its results and then a tape, which is one array for the backward pass.
    """

    has_second_derivative = True

    def __init__(self, name: str, indices: Any) -> None:
        """`indices` is the class of that part of its calls."""
        self.name, self._indices = name, indices

    @abstractmethod
    def forward(self, call: Call, training: bool) -> list[Array]:
        """The outputs, new and contiguous. There is a tape only if `training`."""

    @abstractmethod
    def backward(
        self, call: Call, tape: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Any]:
        """The gradients, with an array for each `needed` input.

        `upstream` has the gradients of the results. If there are several, some may be None.
        """

    @abstractmethod
    def standard(self, call: Call) -> Sequence[Tensor]:
        """The results, from PyTorch's standard operators."""

    def report(self, call: Call, start: float, calls: int) -> None:
        """Adds a pass to the open profiles. A backward pass is no call of its own."""
        first = call.inputs[0]
        record(f"{self.name}({first.shape[-1]})", True, DTYPE_NAMES[first.dtype], start, calls)

    def run(self, call: Call) -> Sequence[Tensor]:
        """The results, from the kernels."""
        return self._run_eagerly(call, is_training(call.inputs))

    @outside_graphs
    def _run_eagerly(self, call: Call, training: bool) -> Sequence[Tensor]:
        if any([item is not None for item in call.indices]):  # the caller may reuse its own
            call = Call(call.inputs, self._indices._make(map(copies, call.indices)), call.options)
        return _Node.apply((self, call), *call.inputs) if training else self.outputs(call, False)

    def outputs(self, call: Call, training: bool) -> list[Tensor]:
        adopt_thread_limit()
        start, arrays = perf_counter(), self.forward(call, training)
        if open_reports:
            self.report(call, start, 1)
        return [*map(torch.from_numpy, arrays)]

    def gradients(
        self, call: Call, tape: Tensor, upstream: Sequence[Any], needed: Sequence[bool]
    ) -> list[Any]:
        """The `needed` gradients, from the kernels. An input that no result uses gets None."""
        adopt_thread_limit()
        start, arrays = perf_counter(), self.backward(call, tape, upstream, needed)
        if open_reports:
            self.report(call, start, 0)
        return [x if x is None else torch.from_numpy(x) for x in compress(arrays, needed)]

    def standard_gradients(
        self, call: Call, sources: Sequence[Tensor], upstream: Sequence[Any], needed: Sequence[bool]
    ) -> Sequence[Tensor]:
        """The `needed` gradients from standard operators, for a traced or transformed pass.

        The inputs of `call` give the numbers, and `sources` their places in the graph.
        """
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            inputs = [source.clone() for source in sources]
            for x, numbers in zip(inputs, call.inputs, strict=True):
                x.detach().copy_(numbers.detach())
            before, this_thread.wants_standard_gradients = (
                this_thread.wants_standard_gradients,
                True,
            )
            try:
                results = self.standard(call._replace(inputs=inputs))
            finally:
                this_thread.wants_standard_gradients = before
        used = [n for n, g in enumerate(upstream) if g is not None and results[n].requires_grad]
        if not used:
            return [torch.zeros_like(x) for x in compress(inputs, needed)]
        gradients = torch.autograd.grad(
            [results[index] for index in used],
            [*compress(inputs, needed)],
            [upstream[index] for index in used],
            create_graph=create_graph,
            materialize_grads=True,
        )
        if not self.has_second_derivative and gradients[0].requires_grad:
            gradients[0].register_hook(self._refuse_second_derivative)
        return gradients

    def _refuse_second_derivative(self, _: Tensor) -> NoReturn:
        raise RuntimeError(
            f"cyops.torch.{self.name} has no second derivatives, nor has PyTorch's own, "
            f"which cyops.torch.revert gives back"
        )


class Operator(EagerOperator):
    """An operator that also has a place in compiled graphs, and chooses its own route."""

    def __init__(self, name: str, indices: Any, options: Any) -> None:
        """`indices` and `options` are the classes of those parts of its calls."""
        super().__init__(name, indices)
        self._options = options
        fields = [f"{kind.__name__} {field}" for field, kind in get_type_hints(options).items()]
        call = ", ".join(["Tensor[] inputs", "Tensor?[] indices", *fields])
        self._forward_op = torch.library.custom_op(
            f"cyops::{name}",
            self._with_flat_arguments(self.outputs, copies),
            mutates_args=(),
            schema=f"({call}, bool training) -> Tensor[]",
        )
        self._forward_op.register_fake(self._with_flat_arguments(self._fake, list))
        self._forward_op.register_autograd(self._differentiate, setup_context=self._save)
        self._backward_op = torch.library.custom_op(
            f"cyops::{name}_backward",
            self._with_flat_arguments(self.gradients, copies),
            mutates_args=(),
            schema=f"({call}, Tensor tape, Tensor?[] upstream, bool[] needed) -> Tensor[]",
        )
        self._backward_op.register_fake(
            lambda inputs, *rest: [x.new_empty(x.shape) for x in compress(inputs, rest[-1])]
        )

    @abstractmethod
    def shapes(self, call: Call) -> list[Sequence[Any]]:
        """The shapes of the results, and then the shape of the tape."""

    @staticmethod
    def takes(first: Any, others: Iterable[Any]) -> bool:
        """Whether the kernels can read the `first` tensor, and no tracer must see into them."""
        return not needs_standard_operators((first, *others)) and suits_kernels(first)

    def __call__(self, call: Call) -> Sequence[Tensor]:
        """The results, for inputs that are `in_one_dtype`, and so on one device."""
        if self.takes(call.inputs[0], (*call.inputs, *call.indices)):
            return self.run(call)
        return run_standard(self.name, self.standard, call)

    def run(self, call: Call) -> Sequence[Tensor]:
        """The results, from the kernels. In eager calls a `torch.library` operator is too slow."""
        training = is_training(call.inputs)
        if torch.compiler.is_dynamo_compiling():
            indices = [as_tensor(item) for item in call.indices]
            outputs = self._forward_op(call.inputs, indices, *call.options, training)
            return outputs[:-1] if training else outputs
        return self._run_eagerly(call, training)

    def _with_flat_arguments(self, method: Callable[..., Any], convert_indices: Any) -> Any:
        count = len(self._options._fields)

        def flat(inputs: list[Tensor], indices: list[Any], *rest: Any) -> Any:
            named = self._indices(*convert_indices(indices)), self._options(*rest[:count])
            return method(Call(inputs, *named), *rest[count:])

        return flat

    def _fake(self, call: Call, training: bool) -> list[Tensor]:
        outputs = [call.inputs[0].new_empty(shape) for shape in self.shapes(call)]
        return outputs if training else outputs[:-1]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        differentiable, indices, *options, _ = inputs
        ctx.count, ctx.options = len(differentiable), self._options(*options)
        ctx.save_for_backward(output[-1], *differentiable, *indices)

    def _differentiate(self, ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
        tape, *saved = ctx.saved_tensors
        call = Call(saved[: ctx.count], self._indices(*saved[ctx.count :]), ctx.options)
        needed, *others = ctx.needs_input_grad
        if torch.is_grad_enabled():
            gradients = self.standard_gradients(call, call.inputs, upstream[:-1], needed)
        else:
            flat = (call.inputs, [*call.indices], *call.options)
            gradients = self._backward_op(*flat, tape, upstream[:-1], needed)
        nothing = [[None] * len(other) if isinstance(other, list) else None for other in others]
        return _spread(gradients, needed), *nothing


def is_training(inputs: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any([x.requires_grad for x in inputs])


def is_plain_inference(inputs: Sequence[Any]) -> bool:
    """Whether they are all ordinary tensors, and the call needs no gradient and is not followed."""
    are_odd = {*map(type, inputs)}.difference(PLAIN_TENSORS)
    return not (are_odd or is_training(inputs) or is_followed())


def _spread(gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if need else None for need in needed]


class _Node(torch.autograd.Function):
    """An eager call's node in autograd's graph. It holds no memory but its saved tensors."""

    @staticmethod
    def forward(ctx: Any, job: tuple[EagerOperator, Call], *sources: Tensor) -> Any:
        operator, (_, indices, options) = job
        # A saved leaf follows `x.data = ...`. An alias keeps the numbers that were used.
        inputs = [x.detach() if x.is_leaf else x for x in sources]
        *results, tape = operator.outputs(Call(inputs, indices, options), True)
        ctx.job = operator, indices, options, (_form(tape), _form(inputs[0]))
        ctx.save_for_backward(tape, *inputs)
        ctx.set_materialize_grads(len(results) == 1)
        return tuple(results)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        tape, *saved = ctx.saved_tensors  # raises if one was freed or edited in place
        (operator, indices, options, forms), needed = ctx.job, ctx.needs_input_grad[1:]
        if (_form(tape), _form(saved[0])) != forms:  # on which the kernels rely
            raise RuntimeError("a saved-tensor hook must not change a tensor's shape or dtype")
        call = Call(saved, indices, options)
        # In a backward pass, gradients are enabled only by create_graph=True.
        if torch.is_grad_enabled() or needs_standard_operators(upstream):
            edges = zip(ctx.next_functions, saved, strict=True)  # a leaf's node holds it
            sources = [getattr(node, "variable", x) for (node, _), x in edges]
            gradients = operator.standard_gradients(call, sources, upstream, needed)
        else:
            gradients = operator.gradients(call, tape, upstream, needed)
        return None, *_spread(gradients, needed)
