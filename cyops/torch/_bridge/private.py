"""All that cyops needs of PyTorch's private names, in forms that work from PyTorch 2.7 on."""

from threading import Thread
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.autograd import forward_ad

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
    """In PyTorch's order, with None for each that is computed, as by a parametrisation."""
    return {name: module._parameters.get(name) for name in module._flat_weights_names}


def flat_weights(module: torch.nn.RNNBase) -> dict[str, Any]:
    """Slower, but exactly those that torch.nn would use, which its subclasses may have replaced."""
    module._update_flat_weights()
    return dict(zip(module._flat_weights_names, module._flat_weights, strict=True))


def set_weights(module: torch.nn.RNNBase, weights: dict[str, Any]) -> None:
    """Without the hooks of registering a parameter, and without touching a shallow copy's."""
    vars(module)["_parameters"] = module._parameters | weights
    module._init_flat_weights()


def take_other_weights(module: torch.nn.RNNBase, twin: torch.nn.RNNBase) -> None:
    """The parameters that a subclass has added."""
    others = twin._parameters.keys() - set(module._flat_weights_names)
    module._parameters.update({name: twin._parameters[name] for name in others})
