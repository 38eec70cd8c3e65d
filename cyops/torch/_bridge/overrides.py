"""Kernels of ours for ATen's composite operators, such as `torch.lstm`, in the whole process.

They sit below PyTorch's modules, TorchScript and the tracers, none of which can tell the change.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from threading import active_count
from time import monotonic, perf_counter
from typing import Any, NamedTuple

import torch

from ..._process.report import open_reports, record
from .private import forget_dispatch, outside_graphs, run_composite, unregister

# Inference mode skips autograd's keys, and comes to BackendSelect. A kernel for the key CPU would
# serve it too, but exporters would then stop decomposing the operator.
CPU_KEYS = ("AutogradCPU", "BackendSelect")
DEVICE_KEYS = ("AutogradCUDA", "AutogradMPS", "AutogradXPU")


class Override(NamedTuple):
    """Our kernel for one of ATen's operators. Both functions take the operator's arguments."""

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


def _register(overrides: tuple[Override, ...], keys: tuple[str, ...]) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    try:
        for override, key in product(overrides, keys):
            library.impl(override.operator, _kernel(*override), key)
            forget_dispatch(override.operator)
    except RuntimeError as error:
        unregister(library)
        raise RuntimeError(
            f"cyops cannot take over the operators of PyTorch {torch.__version__}; "
            f"use cyops.torch.convert instead. PyTorch said: {error}"
        ) from error
    return library


_libraries: dict[Any, torch.library.Library] = {}  # by their overrides and keys
_held: list[tuple[float, Any]] = []  # kernels that are no longer registered, and since when
_HOLD_SECONDS = 60


def _remove(overrides: tuple[Override, ...], keys: tuple[str, ...]) -> None:
    """Unregisters our kernels, if that is safe.

    PyTorch frees a kernel at once, though another thread may be in it, waiting for the GIL. So we
    hold a reference for a while. Before PyTorch 2.9 we cannot, so if there are other threads the
    kernel stays registered, and only passes calls on.
    """
    now = monotonic()
    _held[:] = [(since, kernel) for since, kernel in _held if now - since < _HOLD_SECONDS]
    if active_count() > 1:
        if not hasattr(torch.library, "get_kernel"):
            return
        for override, key in product(overrides, keys):
            _held.append((now, torch.library.get_kernel(override.operator, key)))
    unregister(_libraries.pop((overrides, keys)))
    for override in overrides:
        forget_dispatch(override.operator)


@contextmanager
def overridden(overrides: tuple[Override, ...], keys: tuple[str, ...]) -> Iterator[None]:
    if (overrides, keys) not in _libraries:
        _libraries[overrides, keys] = _register(overrides, keys)
    try:
        yield
    finally:
        _remove(overrides, keys)
