"""Modules in place of torch.nn's, pytorch-crf's and mamba_ssm's, and ragged operators."""

# This comes first. Under `cyops.enable`, importing torch also imports modules of this package,
# and none of them may be half imported at that point.
import torch as _torch  # noqa: F401

from .._public import publish as _publish
from ._cells.scan import scan
from ._classes import _new_module
from ._compare import compare
from ._convert import convert, quantize, revert
from ._crf import CRF
from ._ctc import ctc_loss
from ._ctc_module import CTCLoss
from ._frozen.packed import _FrozenWeight
from ._mamba import Mamba
from ._recurrent.modules import GRU, LSTM, RNN
from ._row_conv import row_conv
from ._scans import linear_scan, selective_scan, selective_scan_fn

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "RNN",
    "CTCLoss",
    "Mamba",
    "compare",
    "convert",
    "ctc_loss",
    "linear_scan",
    "quantize",
    "revert",
    "row_conv",
    "scan",
    "selective_scan",
    "selective_scan_fn",
]

# Pickles name the last two, which must stay as they are.
_publish(__name__, [*map(globals().get, __all__), _new_module, _FrozenWeight])
