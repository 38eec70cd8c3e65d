"""Kernels of ours for ATen's composite operators, such as `torch.lstm`, in the whole process.

They sit below PyTorch's modules, TorchScript and the tracers, none of which can tell the change.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple

import torch

from ..._process.report import open_reports, record
from .private import forget_dispatch, outside_graphs, run_composite, unregister

# Inference mode skips autograd's keys, and comes to BackendSelect. A kernel for the key CPU would
# serve it too, but exporters would then stop decomposing the operator.
CPU_KEYS = ("AutogradCPU", "BackendSelect")
DEVICE_KEYS = ("AutogradCUDA", "AutogradMPS", "AutogradXPU")


class Override(NamedTuple):
    """Both functions take the operator's arguments."""

    operator: Any
    serve: Callable[..., Any]  # gives the results, or as a string the reason why it will not
    describe: Callable[..., str]  # for a profile


def _kernel(operator: Any, serve: Any, describe: Any) -> Callable[..., Any]:
    @outside_graphs
    def kernel(*arguments: Any) -> Any:
        outcome = serve(*arguments)
        if type(outcome) is not str:
            return outcome
        start, results = perf_counter(), run_composite(operator, arguments)
        if open_reports:
            record(describe(*arguments), False, outcome, start)
        return results

    return kernel


@contextmanager
def overridden(overrides: Iterable[Override], keys: Iterable[str]) -> Iterator[None]:
    library, overrides = torch.library.Library("aten", "IMPL"), [*overrides]
    try:
        try:
            for override in overrides:
                for key in keys:
                    library.impl(override.operator, _kernel(*override), key)
                forget_dispatch(override.operator)
        except RuntimeError as error:
            raise RuntimeError(
                f"cyops cannot take over the operators of PyTorch {torch.__version__}; "
                f"use cyops.torch.convert instead. PyTorch said: {error}"
            ) from error
        yield
    finally:
        unregister(library)
        for override in overrides:
            forget_dispatch(override.operator)
