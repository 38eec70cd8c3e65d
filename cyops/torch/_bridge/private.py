"""All that cyops needs of PyTorch's private names, in forms that work from PyTorch 2.7 on."""

from collections.abc import Callable, Collection
from threading import Thread
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.utils.parametrize import is_parametrized

Function = TypeVar("Function", bound=Callable[..., Any])

without_subclasses = torch._C.DisableTorchFunctionSubclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
hollow_tensor: Any = Tensor._make_wrapper_subclass  # which has a shape and a dtype, but no memory
has_dispatch_modes = torch._C._len_torch_dispatch_stack
ctc_forward = torch.ops.aten._ctc_loss
ctc_backward = torch.ops.aten._ctc_loss_backward

# The next three only mark a function. Their public twins import Dynamo, which takes most of a
# second.
_frames = torch._C._dynamo.eval_frame


def never_compile_alone(function: Function, *, nor_its_calls: bool = False) -> Function:
    """Marks a function that Dynamo may inline, but must not compile as a frame of its own."""
    actions = _frames._FrameAction
    below = actions.SKIP if nor_its_calls else actions.DEFAULT
    strategy = _frames._FrameExecStrategy(actions.SKIP, below)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def outside_graphs(function: Function) -> Function:
    """Marks a function at which Dynamo breaks its graph. Dynamo also skips all that it calls."""
    vars(function)["_torchdynamo_disable"] = True
    return never_compile_alone(function, nor_its_calls=True)


def constant_in_graphs(function: Function) -> Function:
    """Marks a function that Dynamo calls while it traces, with no guard on the result."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _dispatch_keys() -> int:
    return torch._C._dispatch_tls_local_include_set().raw_repr()


def in_no_mode(function: Callable[[], Any]) -> Any:
    """Calls a function on a new thread, which is in none of PyTorch's modes even if this one is."""
    results = []
    (thread := Thread(target=lambda: results.append(function()))).start()
    thread.join()
    return results[0]


_PLAIN_KEYS = in_no_mode(_dispatch_keys)


@constant_in_graphs
def _dynamo_exports() -> bool:
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return tracer.export or torch.compiler.is_exporting()


def is_exporting() -> bool:
    """Whether an export is tracing this call.

    The public test is not enough: PyTorch 2.7's Dynamo reads it as true in any graph, and sets its
    flag late.
    """
    if torch.compiler.is_dynamo_compiling():
        return _dynamo_exports()
    return torch.compiler.is_exporting()


def is_in_custom_function() -> bool:
    """Whether the `forward` of an autograd function is running, given that gradients were enabled.

    It turns forward-mode gradients off, which `no_grad` does not.
    """
    return not torch._C._is_fwd_grad_enabled()


def is_followed() -> bool:
    """Whether a tracer, transform or dispatch mode is at work, other than `torch.compile`."""
    if forward_ad._current_level >= 0:
        return True
    if torch.compiler.is_dynamo_compiling():
        return is_exporting() or torch._C._are_functorch_transforms_active()
    return _dispatch_keys() & ~_PLAIN_KEYS != 0  # all the others work by adding a key


_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_PYTHON_DISPATCHER = torch._C.DispatchKeySet(torch._C.DispatchKey.PythonDispatcher).raw_repr()


def run_composite(operator: Any, arguments: tuple[Any, ...]) -> Any:
    """What one of ATen's composite operators would do if nobody had given it another kernel."""
    if _dispatch_keys() & _PYTHON_DISPATCHER:  # for which PyTorch has twins in Python
        return operator.decompose(*arguments)
    return operator._op_dk(_COMPOSITE, *arguments)


def forget_dispatch(operator: Any) -> None:
    """Makes the Python dispatcher forget which of an operator's kernels it chose."""
    operator._dispatch_cache.clear()


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def stored_weights(module: Any) -> dict[str, Any]:
    """A recurrent module's or a Linear's parameters in PyTorch's order, with None for each weight
    that is not a parameter.
    """
    if isinstance(module, torch.nn.Linear):
        has_bias = module._parameters.get("bias", True) is not None
        return {name: module._parameters.get(name) for name in ("weight", "bias")[: 1 + has_bias]}
    return {name: module._parameters.get(name) for name in module._flat_weights_names}


def flat_weights(module: Any) -> dict[str, Any]:
    """The weights that torch.nn would use now, which a program may have replaced in its list.

    One that a parametrisation computes is None. torch.nn would compute it four times.
    """
    weights = stored_weights(module)
    if isinstance(module, torch.nn.Linear):
        return weights
    listed = zip(weights.values(), module._flat_weights, module._flat_weight_refs)  # noqa: B905
    are_current = [w is flat and ref is not None and w is ref() for w, flat, ref in listed]
    if all(are_current) or is_parametrized(module):
        return weights
    module._update_flat_weights()
    return dict(zip(weights, module._flat_weights, strict=True))


def with_weights(state: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    """A module's pickled state, with these in place of the parameters of their names."""
    parameters = state["_parameters"] | weights
    if "_flat_weights" not in state:
        return state | {"_parameters": parameters}
    flat = [*map(parameters.get, state["_flat_weights_names"])]
    return state | {"_parameters": parameters, "_flat_weights": flat}


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it does more than its `forward`."""
    everywhere = torch.nn.modules.module
    return bool(
        module._forward_pre_hooks or module._forward_hooks
        or module._backward_pre_hooks or module._backward_hooks
        or everywhere._global_forward_pre_hooks or everywhere._global_forward_hooks
        or everywhere._global_backward_pre_hooks or everywhere._global_backward_hooks
    )  # fmt: skip


def marks_of(tensors: Collection[Any], kind: type[Tensor]) -> tuple[list[Any], bool]:
    """Returns a mark for each tensor, and whether any of them wants a gradient now.

    A mark changes when its tensor is replaced or written to. It is None for a tensor that is not of
    this `kind`.
    """
    with without_subclasses():
        marks = [(id(x), x._version) if isinstance(x, kind) else None for x in tensors]
        is_recording = torch.is_grad_enabled() and None not in marks
        return marks, is_recording and any([x.requires_grad for x in tensors])


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def count_writes(parameter: torch.nn.Parameter) -> None:
    """Makes sure that PyTorch counts the writes to a parameter.

    A tensor that was made in inference mode has no version counter, so it gets a new body.
    """
    if parameter.is_inference():
        with torch.inference_mode(False):
            body = parameter.detach().clone().requires_grad_(parameter.requires_grad)
        torch._C._swap_tensor_impl(parameter, body)
