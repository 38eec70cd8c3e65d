"""LSTM, GRU, RNN and CTCLoss in place of torch.nn's on the CPU, and operators on ragged tensors."""

from ._convert import convert, revert
from ._ctc_module import CTCLoss
from ._modules import GRU, LSTM, RNN
from ._ops import ctc_loss, row_conv

__all__ = ["GRU", "LSTM", "RNN", "CTCLoss", "convert", "ctc_loss", "revert", "row_conv"]

for _name in __all__:
    globals()[_name].__module__ = __name__  # pickles then name only what is public
