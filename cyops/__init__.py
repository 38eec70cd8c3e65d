"""Run and train recurrent models on ragged batches, fast, on a CPU."""

import sys as _sys

__version__ = "0.2.0"

# NumPy and OpenMP read their thread variables on loading, so `python -m cyops` must leave both to
# its script. While Python looks for a module to run, the first argument is "-m".
_arguments = getattr(_sys, "argv", [])
_module_to_run = _sys.orig_argv[-len(_arguments)] if _arguments[:1] == ["-m"] else ""
_starts_command = _module_to_run.removeprefix("-m") == "cyops"

if not _starts_command:
    from ._bfloat16 import from_bfloat16, to_bfloat16
    from ._config import show_config
    from ._decoding.decoder import CTCDecoder, CTCDecoderStream, CTCHypothesis, CTCWord
    from ._decoding.ngram_model import NGramModel
    from ._layers.conv1d import Conv1d, Conv1dStream
    from ._layers.dense import DenseGradients
    from ._layers.layer import LayerGradients
    from ._layers.linear import Linear
    from ._layers.loading import load, load_onnx, save
    from ._layers.recurrent import GRU, LSTM, RNN
    from ._lod import LoD
    from ._ops.crf import CRFGradients, crf_decode, crf_loss, crf_loss_and_grad, crf_marginals
    from ._ops.ctc import CTCAlignment, ctc_align, ctc_greedy_decode, ctc_loss, ctc_loss_and_grad
    from ._ops.fusion_gru import FusionGRUGradients, fusion_gru, fusion_gru_grad
    from ._ops.fusion_lstm import FusionLSTMGradients, fusion_lstm, fusion_lstm_grad
    from ._ops.log_softmax import log_softmax, log_softmax_grad
    from ._ops.reshape import reshape, reshape_grad
    from ._ops.rnn import RNNGradients, rnn, rnn_grad
    from ._ops.row_conv import RowConvGradients, row_conv, row_conv_grad
    from ._ops.scan import (
        LinearScanGradients,
        SelectiveScanGradients,
        linear_scan,
        linear_scan_grad,
        selective_scan,
        selective_scan_grad,
    )
    from ._process.switch import disable, enable, profile
    from ._public import publish as _publish
    from ._ragged import pack, pad, unpack, unpad
    from ._row_conv_stream import RowConvStream
    from ._threads import get_num_threads, set_num_threads

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "CRFGradients",
    "CTCAlignment",
    "CTCDecoder",
    "CTCDecoderStream",
    "CTCHypothesis",
    "CTCWord",
    "Conv1d",
    "Conv1dStream",
    "DenseGradients",
    "FusionGRUGradients",
    "FusionLSTMGradients",
    "LayerGradients",
    "Linear",
    "LinearScanGradients",
    "LoD",
    "NGramModel",
    "RNNGradients",
    "RowConvGradients",
    "RowConvStream",
    "SelectiveScanGradients",
    "__version__",
    "crf_decode",
    "crf_loss",
    "crf_loss_and_grad",
    "crf_marginals",
    "ctc_align",
    "ctc_greedy_decode",
    "ctc_loss",
    "ctc_loss_and_grad",
    "disable",
    "enable",
    "from_bfloat16",
    "fusion_gru",
    "fusion_gru_grad",
    "fusion_lstm",
    "fusion_lstm_grad",
    "get_num_threads",
    "linear_scan",
    "linear_scan_grad",
    "load",
    "load_onnx",
    "log_softmax",
    "log_softmax_grad",
    "pack",
    "pad",
    "profile",
    "reshape",
    "reshape_grad",
    "rnn",
    "rnn_grad",
    "row_conv",
    "row_conv_grad",
    "save",
    "selective_scan",
    "selective_scan_grad",
    "set_num_threads",
    "show_config",
    "to_bfloat16",
    "unpack",
    "unpad",
]

if not _starts_command:
    _publish(__name__, [globals()[name] for name in __all__ if name != "__version__"])
