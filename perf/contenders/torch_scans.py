"""The selective scan in PyTorch: loops over `unbind`, and mambapy's parallel scan if installed."""

from collections.abc import Callable, Iterator
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from perf.cases import SelectiveScan
from perf.contenders import Entry

HAS_MAMBAPY = find_spec("mambapy") is not None
VERSION = f"mambapy {version('mambapy')}" if HAS_MAMBAPY else ""


def step_by_step(d: Tensor, drive: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """Keeps a step's arrays in the cache."""
    h, readouts = A.new_zeros(len(d), *A.shape), []
    columns = (d[..., None], drive[..., None], B[:, :, None], C[..., None])
    for size, pushed, b, c in zip(*(x.unbind(1) for x in columns), strict=True):
        h = torch.addcmul(pushed * b, (size * A).exp_(), h)
        readouts.append(h @ c)
    return torch.stack(readouts, 1)[..., 0]


def loop(decays: Tensor, drives: Tensor) -> Tensor:
    states = [torch.zeros_like(drives[:, 0])]
    for decay, drive in zip(decays.unbind(1), drives.unbind(1), strict=True):
        states.append(torch.addcmul(drive, decay, states[-1]))
    return torch.stack(states[1:], 1)


def hoisted(scan: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Makes every step's terms first, which takes fewer calls."""

    def readouts(d: Tensor, drive: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        states = scan((d[..., None] * A).exp_(), drive[..., None] * B[:, :, None])
        return (states @ C[..., None])[..., 0]

    return readouts


def entry(name: str, case: SelectiveScan, readouts: Callable[..., Tensor]) -> Entry:
    inputs = {
        k: torch.from_numpy(a).requires_grad_(case.gradient) for k, a in case.inputs().items()
    }
    (u, delta, A, B, C, D, z), grad_y = inputs.values(), torch.from_numpy(case.grad_y())

    @torch.inference_mode(not case.gradient)
    def run() -> dict[str, Any]:
        d = functional.softplus(delta)
        y = torch.addcmul(readouts(d, d * u, A, B, C), D, u) * functional.silu(z)
        gradients = torch.autograd.grad(y, [*inputs.values()], grad_y) if case.gradient else ()
        return dict(zip(inputs, gradients, strict=False), y=y)

    return Entry(name, run, lambda results: {k: x.detach().numpy() for k, x in results.items()})


def entries(case: SelectiveScan, threads: int) -> Iterator[Entry]:
    torch.set_num_threads(threads)
    yield entry("PyTorch loop", case, step_by_step)
    yield entry("PyTorch loop, hoisted", case, hoisted(loop))
    if HAS_MAMBAPY:
        from mambapy.pscan import pscan

        yield entry("mambapy", case, hoisted(pscan))
