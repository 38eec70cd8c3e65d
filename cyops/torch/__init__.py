"""Modules in place of torch.nn's and pytorch-crf's on the CPU, and operators on ragged tensors."""

from ._classes import _new_module
from ._convert import convert, quantize, revert
from ._crf_module import CRF
from ._ctc_module import CTCLoss
from ._frozen_weight import _FrozenWeight
from ._modules import GRU, LSTM, RNN
from ._ops import ctc_loss, row_conv

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "RNN",
    "CTCLoss",
    "convert",
    "ctc_loss",
    "quantize",
    "revert",
    "row_conv",
]

# Pickles then name no file of ours. They name the last two, which must stay as they are.
for _item in [*map(globals().get, __all__), _new_module, _FrozenWeight]:
    _item.__module__ = __name__
