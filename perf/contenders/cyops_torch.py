"""cyops.torch in place of torch.nn, on packed sequences where their lengths differ."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

import cyops.torch
from perf.cases import CRF, CTC, Recurrent
from perf.contenders import TOLERANCES, Entry, drop_in, pytorch, under_autocast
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
        entry = pytorch.module_entry(
            "cyops.torch",
            kind,
            case,
            packed=case.ragged,
            convert=partial(
                cyops.torch.convert, precision="int16" if case.precision == "int16" else None
            ),
            autocast=under_autocast(case),
        )
        yield replace(entry, tolerance=TOLERANCES["int16 training"]) if case.precision else entry
    else:
        yield drop_in_entry("cyops.torch", cyops.torch, case, threads)
