"""LSTM, GRU and RNN in place of torch.nn's on the CPU, and a differentiable row_conv and CTC."""

from ._modules import GRU, LSTM, RNN
from ._ops import ctc_loss, row_conv

__all__ = ["GRU", "LSTM", "RNN", "ctc_loss", "row_conv"]

for _name in __all__:
    globals()[_name].__module__ = __name__  # pickles then name only what is public
