"""A frozen module's stand-in for a parameter: a shape, a dtype and a device, but no values."""

from typing import Any, NoReturn

import torch

_aten = torch.ops.aten
_ALIASES = (_aten.detach, _aten.alias)
_FACTORIES = (
    _aten.new_empty, _aten.new_empty_strided, _aten.new_zeros, _aten.new_ones, _aten.new_full,
    _aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like, _aten.rand_like,
    _aten.randn_like,
)  # fmt: skip


def _refuse(use: Any) -> NoReturn:
    raise RuntimeError(
        f"a weight that cyops.torch.quantize has frozen has no values, and keeps its dtype and "
        f"device, which rules out {use}; use the module's state_dict and load_state_dict, or "
        f"cyops.torch.revert, after which an interrupted move of the model can be repeated"
    )


def _nothing(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """One NaN at every place, for whatever reads the memory behind PyTorch's back."""
    with torch.inference_mode(False):
        return torch.full((), torch.nan, dtype=dtype, device="cpu").expand(shape)


class _FrozenWeight(torch.nn.Parameter):
    """Every operator is refused, but those that are known to read no values."""

    def __new__(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "_FrozenWeight":
        with torch.inference_mode(False):
            return super().__new__(cls, _nothing(shape, dtype), requires_grad=False)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        weight, kwargs = args[0], kwargs or {}
        if operator.overloadpacket in _ALIASES:
            return cls(weight.shape, weight.dtype)
        if operator.overloadpacket in _FACTORIES and "out" not in kwargs:
            return operator(_nothing(weight.shape, weight.dtype), *args[1:], **kwargs)
        result = operator.decompose(*args, **kwargs)  # PyTorch does so too, but in inference mode
        return _refuse(operator) if result is NotImplemented else result

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is not self:  # as in a `to` that changes nothing
            _refuse("setting .data")

    def __dlpack__(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("sharing its memory")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _FrozenWeight, (tuple(self.shape), self.dtype)

    def __deepcopy__(self, memo: Any) -> "_FrozenWeight":
        return _FrozenWeight(self.shape, self.dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"FrozenWeight(shape={tuple(self.shape)}, dtype={self.dtype})"
