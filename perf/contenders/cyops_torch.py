"""cyops.torch in place of torch.nn, on packed sequences where their lengths differ."""

from collections.abc import Iterator

import torch

import cyops.torch
from perf.cases import CRF, CTC, Recurrent
from perf.contenders import Entry, drop_in, pytorch
from perf.contenders.torch_modules import crf_entry, drop_in_entry

VERSION = ""


def entries(case: Recurrent | CTC | CRF, threads: int) -> Iterator[Entry]:
    torch.set_num_threads(threads)
    cyops.set_num_threads(threads)
    if isinstance(case, CRF):
        yield crf_entry("cyops.torch", cyops.torch.CRF, case)
    elif not drop_in(case):
        pytorch.choose_mode(case)
        kind = getattr(cyops.torch, case.cell)
        yield pytorch.module_entry("cyops.torch", kind, case, packed=case.ragged)
    else:
        yield drop_in_entry("cyops.torch", cyops.torch, case, threads)
