"""A loop that gives a module of torch.nn's one frame a call, with or without a backward pass."""

from collections.abc import Iterator

import torch

from perf.contenders import Entry
from perf.programs import lines

VERSION = f"PyTorch {torch.__version__}"
FRAMES = 50


def entries(case: tuple[str, str], threads: int) -> Iterator[Entry]:
    work, variant = case
    kind, task, units, _, batch, *_ = work.replace(",", "").split()
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(int(units), int(units))
    x = torch.randn(FRAMES, 1, int(batch), int(units))
    lines.apply(variant, module)

    def stream() -> torch.Tensor:
        state, total = None, 0
        with torch.set_grad_enabled(task == "training"):
            for frame in x:
                y, state = module(frame, state)
                total = total + y if task == "training" else y
        if task == "training":
            total.sum().backward()
        return y.detach()

    yield Entry(variant, stream, lambda y: {"y": y.numpy()})
