"""What a worker of the sweep loads. `SWEEP_ROLE` says whether it runs our side or the peer's."""

import os
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np
import torch

import cyops
from perf.cases import Arrays, Case
from perf.contenders import TOLERANCES, Entry, pytorch
from perf.sweep import pairs
from perf.sweep.shapes import FAMILIES, is_quantised

VERSION = pytorch.VERSION
IS_OURS = os.environ["SWEEP_ROLE"] == "ours"


def read(result: Any) -> Arrays:
    return {"y": np.array(result.detach().numpy() if torch.is_tensor(result) else result, float)}


def entries(case: Case, threads: int) -> Iterator[Entry]:
    """Yield one entry, or none if there is no peer."""
    torch.set_num_threads(threads)
    cyops.set_num_threads(threads)
    pytorch.choose_mode(case)
    family = FAMILIES[case.group]
    module = family.ours if IS_OURS else family.peer
    if module == "pairs":
        ours, peer = getattr(pairs, case.group)(case)
        if call := ours if IS_OURS else peer:
            tolerance = TOLERANCES["int8"] if is_quantised(case) else 2e-3
            yield Entry(case.group, call, read, tolerance=tolerance)
        return
    # The plainest form comes first, but PyTorch needs a ragged batch packed, and a quantised layer
    # has its default `input_dtype` last.
    found = import_module(f"perf.contenders.{module}").entries(case, threads)
    is_packed = module == "pytorch" and getattr(case, "ragged", False)
    if is_packed or (IS_OURS and is_quantised(case)):
        next(found)
    yield next(found)
