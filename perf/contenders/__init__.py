"""Who races. Each contender's module has `entries(case, threads)`, which yields its variants."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

from perf.cases import CRF, Arrays, Case, LinearScan, Recurrent, Scan, SelectiveScan

PEAK_FLOPS_PER_THREAD = 1_000_000_000  # the work in one call of the "peak" contender
# Enough to tell rounding from a wrong result.
TOLERANCES = {"int8": 0.1, "int16": 1e-3, "int16 training": 3e-3, "bfloat16": 0.1}


@dataclass(frozen=True)
class Entry:
    """One way to compute a case, with everything prepared that need not be timed."""

    name: str
    call: Callable[[], Any]
    read: Callable[[Any], Arrays]  # from the call's result to the reference's names and layout
    rows: slice = field(default_factory=lambda: slice(None))  # those that match the reference
    tolerance: float | None = None  # in place of the case's, for quantised arithmetic


@dataclass(frozen=True)
class Contender:
    module: str
    role: Literal["ours", "peer", "baseline", "peak"]
    packages: tuple[str, ...]
    runs: Callable[[Case], bool] = lambda case: True

    def installed(self) -> bool:
        return all(find_spec(package) for package in self.packages)

    @property
    def path(self) -> str:
        return f"{__name__}.{self.module}"

    def load(self) -> Any:
        return import_module(self.path)


def drop_in(case: Case) -> bool:
    """Whether the case sets a module of cyops.torch against the one that it replaces."""
    return case.group.startswith("torch_")


def under_autocast(case: Case) -> bool:
    return isinstance(case, Recurrent) and case.precision == "autocast"


def has_operator(case: Case) -> bool:
    """Whether the frameworks have it built in."""
    return not drop_in(case) and not isinstance(case, Scan)


def exportable(case: Case) -> bool:
    return not case.gradient and has_operator(case)


def is_crf(case: Case) -> bool:
    return isinstance(case, CRF)


def is_selective(case: Case) -> bool:
    return isinstance(case, SelectiveScan)


def is_layer(case: Case) -> bool:
    return isinstance(case, Recurrent) and case.call == "layer" and not under_autocast(case)


CONTENDERS = {
    "cyops": Contender(
        "cyops_arrays", "ours", ("cyops",), lambda case: not (drop_in(case) or under_autocast(case))
    ),
    "cyops.torch": Contender(
        "cyops_torch",
        "ours",
        ("torch", "cyops.torch"),
        lambda case: (
            case.group in ("training", "training_int16") or drop_in(case) or under_autocast(case)
        ),
    ),
    "torch": Contender(
        "pytorch", "peer", ("torch",), lambda case: case.group != "silero" and has_operator(case)
    ),
    "torch.nn": Contender(
        "torch_modules", "peer", ("torch",), lambda case: drop_in(case) and not is_crf(case)
    ),
    "pytorch-crf": Contender("pytorch_crf", "peer", ("torch", "torchcrf"), is_crf),
    "hmmlearn": Contender(
        "hmm_learn", "peer", ("hmmlearn",), lambda case: is_crf(case) and not case.gradient
    ),
    "torch-scans": Contender("torch_scans", "peer", ("torch",), is_selective),
    "multiply": Contender(
        "multiply", "peer", ("numpy",), lambda case: isinstance(case, LinearScan)
    ),
    "jax": Contender(
        "jax_scan", "peer", ("jax",), lambda case: is_layer(case) or is_selective(case)
    ),
    "onnxruntime": Contender(
        "onnx_runtime",
        "peer",
        ("onnx", "onnxruntime"),
        lambda case: exportable(case) and not under_autocast(case),
    ),
    "openvino": Contender(
        "open_vino",
        "peer",
        ("onnx", "openvino"),
        lambda case: exportable(case) and case.group != "silero",
    ),
    # A bare product is NumPy's own ground, so there it counts as a peer.
    "blas": Contender("plain_numpy", "peer", ("numpy",), lambda case: case.group == "linear"),
    "numpy": Contender("plain_numpy", "baseline", ("numpy",), lambda case: case.group != "linear"),
    "peak": Contender("fma_peak", "peak", ("cyops",), lambda case: case.flops() > 0),
}
