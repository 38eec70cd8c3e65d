"""All that cyops needs of PyTorch's private names, in forms that work from PyTorch 2.7 on."""

from collections.abc import Collection
from threading import Thread
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.autograd import forward_ad
from torch.nn.utils.parametrize import is_parametrized

dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback  # None outside its reach
without_subclasses = torch._C.DisableTorchFunctionSubclass
never_compile_alone = torch._dynamo.eval_frame.skip_code
has_dispatch_modes = torch._C._len_torch_dispatch_stack
ctc_forward = torch.ops.aten._ctc_loss
ctc_backward = torch.ops.aten._ctc_loss_backward


def _dispatch_keys() -> int:
    return torch._C._dispatch_tls_local_include_set().raw_repr()


_plain_keys: list[int] = []  # those of a new thread, which is in no mode even if this import is
(_new_thread := Thread(target=lambda: _plain_keys.append(_dispatch_keys()))).start()
_new_thread.join()


@torch.compiler.assume_constant_result
def _dynamo_exports() -> bool:
    return InstructionTranslator.current_tx().export


def is_exporting() -> bool:
    """In PyTorch 2.7, the public test is true in `torch.compile` too, and its flag is set late."""
    if torch.compiler.is_dynamo_compiling() and _dynamo_exports():
        return True
    return torch.compiler._is_exporting_flag


def is_followed() -> bool:
    """Whether a tracer, transform or dispatch mode is at work, other than `torch.compile`."""
    if forward_ad._current_level >= 0:
        return True
    if torch.compiler.is_dynamo_compiling():
        return is_exporting() or torch._C._are_functorch_transforms_active()
    return _dispatch_keys() & ~_plain_keys[0] != 0  # all the others work by adding a key


def stored_weights(module: torch.nn.RNNBase) -> dict[str, Any]:
    """The parameters in PyTorch's order, with None for each weight that is not a parameter."""
    return {name: module._parameters.get(name) for name in module._flat_weights_names}


def flat_weights(module: torch.nn.RNNBase) -> dict[str, Any]:
    """The weights that torch.nn would use now, which a program may have replaced in its list.

    One that a parametrisation computes is None. torch.nn would compute it four times.
    """
    weights = stored_weights(module)
    listed = zip(weights.values(), module._flat_weights, module._flat_weight_refs)  # noqa: B905
    are_current = [w is flat and ref is not None and w is ref() for w, flat, ref in listed]
    if all(are_current) or is_parametrized(module):
        return weights
    module._update_flat_weights()
    return dict(zip(weights, module._flat_weights, strict=True))


def with_weights(state: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    """A recurrent module's pickled state, with these in place of the parameters of their names."""
    parameters = state["_parameters"] | weights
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
    """What changes when a tensor of this kind is replaced or written to, for each of them.

    With that comes whether one of them wants a gradient now.
    """
    with without_subclasses():
        marks = [(id(x), x._version) if isinstance(x, kind) else None for x in tensors]
        is_recording = torch.is_grad_enabled() and None not in marks
        return marks, is_recording and any([x.requires_grad for x in tensors])


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def count_writes(parameter: torch.nn.Parameter) -> None:
    """A tensor that was made in inference mode has no version counter, so it gets a new body."""
    if parameter.is_inference():
        with torch.inference_mode(False):
            body = parameter.detach().clone().requires_grad_(parameter.requires_grad)
        torch._C._swap_tensor_impl(parameter, body)
