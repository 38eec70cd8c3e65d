"""Run and train recurrent models on ragged batches, fast, on a CPU."""

__version__ = "0.1.0"

from ._config import show_config
from ._lod import LoD
from ._ops.row_conv import row_conv, row_conv_grad
from ._ragged import pack, pad, unpack, unpad
from ._row_conv_stream import RowConvStream
from ._threads import get_num_threads, set_num_threads

__all__ = [
    "LoD",
    "RowConvStream",
    "__version__",
    "get_num_threads",
    "pack",
    "pad",
    "row_conv",
    "row_conv_grad",
    "set_num_threads",
    "show_config",
    "unpack",
    "unpad",
]
