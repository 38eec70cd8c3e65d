"""pytorch-crf, whose module cyops.torch.CRF replaces."""

from collections.abc import Iterator
from importlib.metadata import version

import torch
import torchcrf

from perf.cases import CRF
from perf.contenders import Entry
from perf.contenders.torch_modules import crf_entry

VERSION = f"pytorch-crf {version('pytorch-crf')}"


def entries(case: CRF, threads: int) -> Iterator[Entry]:
    torch.set_num_threads(threads)
    yield crf_entry("pytorch-crf", torchcrf.CRF, case)
