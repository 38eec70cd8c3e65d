"""mamba_ssm's block on the kernels."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._checks import choice, integer
from .._ragged import rows_of_mask
from ._bridge.lengths import padded_lengths, step_mask
from ._bridge.private import has_hooks
from ._bridge.tensors import view, widened
from ._bridge.tracing import Leaf, are_readable, given_lengths, run_standard
from ._row_conv import row_conv
from ._scans import selective_scan

Cache = tuple[Tensor, Tensor]  # the last d_conv inputs of the convolution, and the scan's state


def _is_plain(conv: Any, taps: int) -> bool:
    """Whether calling it is the causal convolution by its weight and bias, and no more."""
    if type(conv) is not nn.Conv1d or has_hooks(conv) or "forward" in conv.__dict__:
        return False
    form = (conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.padding_mode)
    return form == ((taps,), (taps - 1,), (1,), (1,), "zeros") and conv.groups == conv.in_channels


def causal_convolution(conv: Any, x: Tensor, lod: Any) -> Tensor:
    """Convolves a ragged or batch-first x with the weight and bias of a depthwise `Conv1d`."""
    weight = conv.weight.squeeze(1).t().contiguous()
    y = row_conv(x.contiguous(), lod, weight, past=len(weight) - 1, batch_first=True)
    return y if conv.bias is None else y + conv.bias


class Mamba(Leaf):
    """The block of Mamba-1, in place of `mamba_ssm.Mamba`, which needs CUDA.

    It has the same arguments, `state_dict`, initialisation, `step` and cache. Its `forward` also
    takes the `lengths` of padded sequences.

    Parameters
    ----------
    d_model : int
        The number of features of the input and of the output.
    d_state : int, default 16
        The number of states of each channel.
    d_conv : int, default 4
        The number of steps that the causal convolution covers.
    expand : float, default 2
        The block has `d_inner = int(expand * d_model)` channels.
    dt_rank : int or "auto", default "auto"
        The rank of the projection that gives the step sizes. "auto" is `d_model / 16`, rounded up.
    dt_min, dt_max : float, default 0.001 and 0.1
        The initial step sizes are drawn log-uniformly between these.
    dt_init : {"random", "constant"}, default "random"
        Whether that projection's weights start uniform within a bound, or equal to the bound.
    dt_scale : float, default 1.0
        That bound is `dt_scale / sqrt(dt_rank)`.
    dt_init_floor : float, default 1e-4
        The least initial step size.
    conv_bias : bool, default True
        Whether the convolution has a bias.
    bias : bool, default False
        Whether the input and output projections have biases.
    use_fast_path : bool, default True
        It has no effect.
    layer_idx : int, optional
        The key of this block's cache in `inference_params`.
    device, dtype : optional
        Those of the parameters. `A_log` and `D` start as float32 whatever `dtype` is.

    Notes
    -----
    The block has mamba_ssm's interface, so it cannot be the `mixer` of a transformers block, or
    serve mambapy's `step`. To run a transformers model on cyops, use `convert`.

    No gradient flows through the cache. The projections are PyTorch's, so their last bits may
    depend on the other sequences of the batch. If `conv1d` is pruned, hooked or replaced, the block
    calls that module, which is slower. Other devices and tracers get a loop of standard operators,
    so an exported graph has a fixed number of steps.

    Examples
    --------
    >>> import torch
    >>> from cyops.torch import Mamba
    >>> mamba, x = Mamba(d_model=8), torch.randn(2, 9, 8)
    >>> mamba(x, lengths=[9, 4]).shape
    torch.Size([2, 9, 8])
    >>> cache = mamba.allocate_inference_cache(2)
    >>> mamba.step(x[:, :1], *cache)[0].shape
    torch.Size([2, 1, 8])
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.d_model = integer("d_model", d_model, minimum=1)
        self.d_state = integer("d_state", d_state, minimum=1)
        self.d_conv = integer("d_conv", d_conv, minimum=1)
        self.d_inner = inner = integer("expand * d_model", int(expand * d_model), minimum=1)
        dt_rank = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        self.dt_rank = integer("dt_rank", dt_rank, minimum=1)
        self.expand, self.use_fast_path, self.layer_idx = expand, use_fast_path, layer_idx

        where = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, 2 * inner, bias, **where)
        self.conv1d = nn.Conv1d(
            inner, inner, d_conv, padding=d_conv - 1, groups=inner, bias=conv_bias, **where
        )
        self.activation, self.act = "silu", nn.SiLU()
        self.x_proj = nn.Linear(inner, self.dt_rank + 2 * d_state, False, **where)
        self.dt_proj = nn.Linear(self.dt_rank, inner, **where)
        bound = dt_scale / math.sqrt(self.dt_rank)
        with torch.no_grad():
            if choice("dt_init", dt_init, ("random", "constant")) == "random":
                self.dt_proj.weight.uniform_(-bound, bound)
            else:
                self.dt_proj.weight.fill_(bound)
            # Step sizes start log-uniform. The bias is what softplus turns into them.
            sizes = dt_min * (dt_max / dt_min) ** widened(torch.rand(inner, **where))
            sizes = sizes.clamp(min=dt_init_floor)
            self.dt_proj.bias.copy_(sizes + (-(-sizes).expm1()).log())
        orders = torch.arange(1, d_state + 1, dtype=torch.float32, device=device)
        self.A_log = nn.Parameter(orders.log().repeat(inner, 1))
        self.D = nn.Parameter(torch.ones(inner, device=device))
        self.out_proj = nn.Linear(inner, d_model, bias, **where)
        # Models and training scripts that were written for mamba_ssm look for these marks.
        vars(self.dt_proj.bias)["_no_reinit"] = True
        vars(self.A_log)["_no_weight_decay"] = vars(self.D)["_no_weight_decay"] = True

    def extra_repr(self) -> str:
        return "cyops=float"

    def forward(
        self,
        hidden_states: Tensor,
        inference_params: Any = None,
        *_: Any,
        lengths: Any = None,
        **foreign: Any,
    ) -> Tensor:
        """Runs the block over a batch of sequences.

        Parameters
        ----------
        hidden_states : Tensor
            (batch, steps, d_model).
        inference_params : optional
            An object like mamba_ssm's `InferenceParams`. The block keeps its cache in the object's
            `key_value_memory_dict`, and goes on from that cache if `seqlen_offset` is above 0.
        lengths : list of int or Tensor, optional
            The length of each sequence. The padding behind it is not read, and gives zeros.

        Returns
        -------
        Tensor
            (batch, steps, d_model).
        """
        lengths = given_lengths(_, lengths, "hidden_states and inference_params")
        if foreign or not (inference_params is None or hasattr(inference_params, "seqlen_offset")):
            got = ", ".join(foreign) or f"a {type(inference_params).__name__} as inference_params"
            raise TypeError(
                f"cyops.torch.Mamba takes mamba_ssm's arguments, got {got}. It cannot be the mixer "
                f"of a transformers block: keep that library's own. In place of a mask, put the "
                f"padding behind and pass lengths by its name"
            )
        if inference_params is None:
            return self._run(hidden_states, lengths, None, False)
        if self.layer_idx is None:
            raise ValueError("a Mamba needs a layer_idx to find its cache in inference_params")
        caches = inference_params.key_value_memory_dict
        if self.layer_idx not in caches:
            caches[self.layer_idx] = self.allocate_inference_cache(hidden_states.shape[0])
        resumes = inference_params.seqlen_offset > 0
        if resumes and lengths is None:
            return self.step(hidden_states, *caches[self.layer_idx])[0]
        return self._run(hidden_states, lengths, caches[self.layer_idx], resumes)

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Goes on from a cache for one step or more, and updates the cache in place.

        Parameters
        ----------
        hidden_states : Tensor
            The next steps, (batch, steps, d_model).
        conv_state, ssm_state : Tensor
            The cache, as `allocate_inference_cache` gives it. Both parts are required.

        Returns
        -------
        output : Tensor
            (batch, steps, d_model).
        conv_state, ssm_state : Tensor
            The tensors that were given.
        """
        if ssm_state is None:
            raise TypeError(
                "step takes hidden_states, conv_state and ssm_state, as in mamba_ssm. For the step "
                "of a mambapy model, load this block's state dict into mambapy's MambaBlock"
            )
        return self._run(hidden_states, None, (conv_state, ssm_state), True), conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int | None = None, dtype: Any = None, **_: Any
    ) -> Cache:
        """Makes the cache for `step`, filled with zeros.

        Parameters
        ----------
        batch_size : int
            The number of sequences.
        max_seqlen : int, optional
            It has no effect, as the cache does not grow.
        dtype : torch.dtype, optional
            By default it is that of the convolution's weight.

        Returns
        -------
        conv_state : Tensor
            The last inputs of the convolution, (batch_size, d_inner, d_conv).
        ssm_state : Tensor
            The state of the scan, (batch_size, d_inner, d_state).
        """
        like, shape = self.conv1d.weight, (batch_size, self.d_inner)
        conv_state = like.new_zeros(*shape, self.d_conv, dtype=dtype)
        return conv_state, like.new_zeros(*shape, self.d_state, dtype=dtype)

    def _run(self, x: Any, lengths: Any, cache: Cache | None, resumes: bool) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"hidden_states must be a tensor, got {type(x).__name__}")
        if x.ndim != 3 or x.shape[2] != self.d_model:
            raise ValueError(
                f"hidden_states must have shape (batch, steps, {self.d_model}), "
                f"got {tuple(x.shape)}"
            )
        widths = (self.d_conv, self.d_state)
        for state, width in zip(cache, widths, strict=True) if cache else ():
            shape = (x.shape[0], self.d_inner, width)
            got = tuple(state.shape) if isinstance(state, Tensor) else type(state).__name__
            if got != shape:
                raise ValueError(f"the cache must have shape {shape}, got {got}")
        if lengths is None:
            return self._mix(x, None, cache, resumes)

        lengths = run_standard("Mamba", padded_lengths, lengths, x, True, "lengths")
        mask = step_mask(lengths, x)
        skips_padding = cache is None and x.is_cpu and _is_plain(self.conv1d, self.d_conv)
        if not (skips_padding and are_readable([x, lengths])):
            return torch.where(mask, self._mix(torch.where(mask, x, 0), lengths, cache, resumes), 0)
        places = torch.from_numpy(rows_of_mask(view(mask[..., 0])))
        y = self._mix(x.flatten(0, 1).index_select(0, places), lengths, None, False)
        return y.new_zeros(mask.numel(), self.d_model).index_copy(0, places, y).view(x.shape)

    def _mix(self, x: Tensor, lod: Any, cache: Cache | None, resumes: bool) -> Tensor:
        """The block's output for a ragged or padded x. With a cache, x must be padded."""
        x, z = self.in_proj(x).chunk(2, -1)
        if cache is None:
            u, state = self._convolve(x, lod if x.ndim == 2 else None), None
        else:
            earlier = cache[0].transpose(1, 2).to(x.dtype)
            x = torch.cat([earlier if resumes else torch.zeros_like(earlier), x], 1)
            u = self._convolve(x, None)[:, self.d_conv :]
            state = cache[1].clone() if resumes else None  # the backward pass may need it
        sizes, B, C = self.x_proj(u).split([self.dt_rank, self.d_state, self.d_state], -1)
        y, state = selective_scan(
            u, lod, self.dt_proj(sizes), -widened(self.A_log).exp(), B, C, D=self.D, z=z,
            delta_softplus=True, state=state, batch_first=True,
        )  # fmt: skip
        y = self.out_proj(y.to(u.dtype))
        if cache is not None:
            ends = step_mask(lod, u).sum(1, keepdim=True)
            last = ends + torch.arange(self.d_conv, device=x.device).unsqueeze(1)
            cache[0].copy_(x.detach().gather(1, last.expand(-1, -1, self.d_inner)).transpose(1, 2))
            cache[1].copy_(state.detach())
        return y

    def _convolve(self, x: Tensor, lod: Any) -> Tensor:
        conv = self.conv1d
        if not (x.is_cpu and _is_plain(conv, self.d_conv)):
            if x.shape[1] == 0:  # which PyTorch's convolution refuses
                return x
            return self.act(conv(x.transpose(1, 2))[..., : x.shape[1]].transpose(1, 2)).to(x.dtype)
        return self.act(causal_convolution(conv, x, lod)).to(x.dtype)
