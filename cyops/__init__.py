"""Run and train recurrent models on ragged batches, fast, on a CPU."""

__version__ = "0.1.0"

from ._config import show_config
from ._lod import LoD
from ._ragged import pack, pad, unpack, unpad
from ._threads import get_num_threads, set_num_threads

__all__ = [
    "LoD",
    "__version__",
    "get_num_threads",
    "pack",
    "pad",
    "set_num_threads",
    "show_config",
    "unpack",
    "unpad",
]
