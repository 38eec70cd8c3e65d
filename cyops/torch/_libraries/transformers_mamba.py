"""The `forward` of transformers' Mamba and Mamba2 mixers, with their masks and caches.

Values are (batch, steps, channels) throughout, as the kernels take them. A cache holds the last
inputs of the convolution as (batch, channels, steps).
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._bridge.tracing import obstacle
from .._mamba import causal_convolution
from .._scans import selective_scan

# The library's other keywords pack several sequences into one, or are older names.
_UNUSED_KEYWORDS = (
    "num_items_in_batch", "output_attentions", "output_hidden_states", "position_ids",
    "token_type_ids", "use_cache",
)  # fmt: skip


def _obstacle(mixer: Any, x: Any, cache: Any, mask: Any, keywords: dict[str, Any]) -> str | None:
    if reason := obstacle(mixer.conv1d.weight, (x, mask, mixer.A_log, mixer.D)):
        return reason
    if mixer.conv1d.weight.dtype != torch.float32:  # the library computes some of it in float32
        return "weights that are not float32"
    if any([hasattr(part, "_hf_hook") for part in mixer.children()]):
        return "weights that accelerate moves"
    for name, value in keywords.items():
        if value is not None and name not in _UNUSED_KEYWORDS:
            return f"the argument {name}"
    if x.ndim != 3 or x.numel() == 0 or mixer.activation not in ("silu", "swish"):
        return "unusual arguments, or an activation other than SiLU"
    if cache is not None and cache.is_recording_past(mixer.layer_idx):
        return "a cache that records every step"
    return None


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else (x * mask.unsqueeze(2)).to(x.dtype)


def _convolved(mixer: Any, x: Tensor, cache: Any) -> Tensor:
    conv, steps = mixer.conv1d, x.shape[1]
    if cache is not None:
        options = {"state_idx": 0, "conv_kernel_size": conv.kernel_size[0]}
        x = cache.update_conv_state(x.transpose(1, 2), mixer.layer_idx, **options).transpose(1, 2)
    return functional.silu(causal_convolution(conv, x, None)[:, -steps:]).to(x.dtype)


def _state(mixer: Any, cache: Any) -> Tensor | None:
    return None if cache is None else cache.get_recurrent_state(mixer.layer_idx, state_idx=0)


def mamba(
    mixer: Any, hidden_states: Any, cache: Any = None, attention_mask: Any = None, **keywords: Any
) -> Any:
    if reason := _obstacle(mixer, hidden_states, cache, attention_mask, keywords):
        return reason
    # The library goes on from its cached state only for a single step.
    state = _state(mixer, cache) if hidden_states.shape[1] == 1 else None
    x, z = mixer.in_proj(_masked(hidden_states, attention_mask)).chunk(2, 2)
    u = _masked(_convolved(mixer, x, cache), attention_mask)
    orders = mixer.ssm_state_size
    sizes, B, C = mixer.x_proj(u).split([mixer.time_step_rank, orders, orders], 2)
    y, state = selective_scan(
        u, None, functional.linear(sizes, mixer.dt_proj.weight), -mixer.A_log.float().exp(), B, C,
        D=mixer.D, z=z, delta_bias=mixer.dt_proj.bias, delta_softplus=True,
        state=None if state is None else state.clone(), batch_first=True,
    )  # fmt: skip
    if cache is not None:
        cache.update_recurrent_state(state, mixer.layer_idx)
    return mixer.out_proj(y.to(hidden_states.dtype))


def mamba2(
    mixer: Any, hidden_states: Any, cache: Any = None, attention_mask: Any = None, **keywords: Any
) -> Any:
    """Mamba2's `forward`. Its scan is Mamba's, with one decay and one step size for each head."""
    if reason := _obstacle(mixer, hidden_states, cache, attention_mask, keywords):
        return reason
    channels, groups, orders = mixer.intermediate_size, mixer.n_groups, mixer.ssm_state_size
    projected = mixer.in_proj(_masked(hidden_states, attention_mask))
    z, x, sizes = projected.split([channels, mixer.conv_dim, mixer.num_heads], 2)
    x = _masked(_convolved(mixer, x, cache), attention_mask)
    u, B, C = x.split([channels, groups * orders, groups * orders], 2)
    earlier, sizes = _state(mixer, cache), functional.softplus(sizes + mixer.dt_bias)
    if earlier is None or hidden_states.shape[1] > 1:  # the library's single step has no limits
        sizes = sizes.clamp(*mixer.time_step_limit)
    sizes, A, D = [
        part.repeat_interleave(mixer.head_dim, -1)
        for part in (sizes, -mixer.A_log.float().exp(), mixer.D)
    ]
    states: Any = (
        [None] * groups if earlier is None else earlier.flatten(1, 2).clone().chunk(groups, 1)
    )
    by_group = zip(
        *[part.chunk(groups, -1) for part in (u, sizes, A, B, C, D)], states, strict=True
    )
    results = [
        selective_scan(
            u,
            None,
            sizes,
            A.unsqueeze(1).expand(-1, orders),
            B,
            C,
            D=D,
            state=state,
            batch_first=True,
        )
        for u, sizes, A, B, C, D, state in by_group
    ]
    if cache is not None:
        state = torch.cat([state for _, state in results], 1)
        cache.update_recurrent_state(state.unflatten(1, (-1, mixer.head_dim)), mixer.layer_idx)
    y = mixer.norm(torch.cat([y for y, _ in results], 2), z)
    return mixer.out_proj(y.to(hidden_states.dtype))
