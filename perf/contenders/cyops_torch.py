"""cyops.torch in place of torch.nn, on packed sequences where their lengths differ."""

from collections.abc import Iterator

import torch

import cyops.torch
from perf.cases import Recurrent
from perf.contenders import Entry
from perf.contenders.pytorch import module_entry

VERSION = ""


def entries(case: Recurrent, threads: int) -> Iterator[Entry]:
    torch.set_num_threads(threads)
    cyops.set_num_threads(threads)
    yield module_entry("cyops.torch", getattr(cyops.torch, case.cell), case, packed=case.ragged)
