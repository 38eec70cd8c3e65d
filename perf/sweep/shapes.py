"""The sweep's families of calls, and how each draws a case."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from perf import cases
from perf.cases import Case, Recurrent

MOST_ELEMENTS = 4_000_000  # in an array
MOST_PRODUCTS = 400_000_000  # multiply-adds in a forward pass


@dataclass(frozen=True)
class Paired(Case):
    """A call that only the sweep has: `group` names its function in `pairs.py`."""

    lengths: tuple[int, ...]
    width: int  # of the input
    size: int  # the call's other size, such as its outputs, labels or states
    taps: int = 1
    stride: int = 1


class Family(NamedTuple):
    draw: Callable[["Draw"], Case]
    ours: str = "pairs"  # modules of `perf.contenders`, or else `pairs`
    peer: str = "pairs"


class TooLargeError(Exception):
    """The sizes are drawn again."""


class Draw:
    """Sizes are even on a logarithmic scale, so tiny and narrow ones are as common as large."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng

    def size(self, most: int, least: int = 1) -> int:
        size = int(math.exp(self.rng.uniform(math.log(least), math.log(most + 1))))
        is_round = self.rng.random() < 0.3  # as users' sizes often are
        return max(least, 2 ** int(math.log2(size))) if is_round else size

    def one_of(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def lengths(self, batch: int = 256, steps: int = 1000, ragged: bool = True) -> tuple[int, ...]:
        count, longest = self.size(batch), self.size(steps)
        shortest = self.one_of(longest, 1 + longest // 4) if ragged else longest
        return cases.between(count, shortest, longest)


def limit(elements: float, products: float = 0) -> None:
    if elements > MOST_ELEMENTS or products > MOST_PRODUCTS:
        raise TooLargeError


def recurrent(draw: Draw, **fixed: Any) -> Recurrent:
    sizes = draw.size(512), draw.size(1024, 4), draw.one_of(1, 1, 2), draw.one_of(1, 1, 2)
    lengths = draw.lengths(128, 300, ragged=fixed.get("cell") != "RNN")
    case = Recurrent("", draw.one_of("LSTM", "LSTM", "GRU", "RNN"), *sizes, lengths)
    case = replace(case, **fixed)
    if case.call == "step":
        case = replace(case, layers=1, directions=1, lengths=(1,) * len(lengths))
    elif case.call == "operator" and case.cell != "RNN":
        case = replace(case, layers=1, directions=1)
    weights = sum(weight.size for weight in replace(case, dtype="float32").weights().values())
    limit(weights / 2, weights * max(case.lengths) * len(case.lengths))
    return case


def row_conv(draw: Draw) -> Case:
    case = cases.RowConv("", draw.size(8000), draw.size(2560), draw.size(65))
    limit(case.rows * case.width, case.flops() / 2)
    return case


def log_softmax(draw: Draw) -> Case:
    shape = draw.size(8000), draw.size(32000, 2), draw.one_of(1, 1, draw.size(256))
    limit(math.prod(shape))
    return cases.LogSoftmax("", shape, 1) if shape[2] > 1 else cases.LogSoftmax("", shape[:2])


def reshape(draw: Draw) -> Case:
    rows, width = draw.size(4000), draw.size(1000)
    return cases.Reshape("", (rows, width), (width, rows))


def ctc(draw: Draw) -> Case:
    steps, batch, classes = draw.size(500, 3), draw.size(64), draw.size(5000, 3)
    limit(steps * batch * classes)
    return cases.CTC("", steps, batch, classes, draw.size(steps // 3))


def crf(draw: Draw) -> Case:
    case = cases.CRF("", draw.size(64), draw.size(400, 2), draw.size(200, 2))
    limit(case.batch * case.steps * case.tags**2)
    return case


def scan(kind: Any, draw: Draw) -> Case:
    case = kind("", draw.size(256), draw.size(500), draw.size(1536))
    orders = {"orders": draw.size(32)} if kind is cases.SelectiveScan else {}
    limit(case.batch * case.steps * case.channels * orders.get("orders", 1))
    return replace(case, **orders)


def paired(draw: Draw, width: int = 512, size: int = 1, taps: int = 1, steps: int = 500) -> Case:
    lengths, taps = draw.lengths(300, steps), draw.size(taps)
    case = Paired("", lengths, draw.size(width), draw.size(size), taps, draw.size(min(taps, 10)))
    rows = max(lengths) * len(lengths)
    limit(rows * max(case.width, case.size), rows * case.width * case.size * taps)
    return case


def small(draw: Draw, **most: int) -> Case:
    """Draws a small case, for a call whose peer is a slow loop."""
    case: Any = paired(draw, steps=100, **most)
    limit(max(case.lengths) * len(case.lengths) * case.width * max(case.width, case.size) * 2)
    return case


def on_arrays(draw: Callable[[Draw], Case], peer: str = "pytorch") -> Family:
    return Family(draw, "cyops_arrays", peer)


dense = partial(paired, width=1024, size=1024)
conv1d = partial(paired, width=256, size=256, taps=101, steps=4000)
layer = partial(small, width=256, size=256)
tagged = partial(small, width=100)
BOTH_PASSES = {
    "layer": on_arrays(recurrent),
    "fusion_lstm": on_arrays(partial(recurrent, cell="LSTM", call="operator")),
    "fusion_gru": on_arrays(partial(recurrent, cell="GRU", call="operator"), "plain_numpy"),
    "rnn": on_arrays(partial(recurrent, cell="RNN", call="operator")),
    "row_conv": on_arrays(row_conv),
    "log_softmax": on_arrays(log_softmax),
    "reshape": on_arrays(reshape, "plain_numpy"),
    "linear_scan": on_arrays(partial(scan, cases.LinearScan), "plain_numpy"),
    "selective_scan": on_arrays(partial(scan, cases.SelectiveScan), "torch_scans"),
    "linear": Family(dense),
    "conv1d": Family(conv1d),
    "crf_loss": Family(tagged),
    "modules": Family(recurrent, "cyops_torch", "pytorch"),
    "torch_crf": Family(crf, "cyops_torch", "pytorch_crf"),
    "tensor_row_conv": Family(partial(paired, taps=65)),
    "tensor_ctc_loss": Family(partial(paired, size=20)),
    "tensor_linear_scan": Family(partial(paired, steps=100)),
    "mamba": Family(partial(small, width=128, size=16)),
    "keras_layer": Family(layer),
}
FORWARD = {
    "step": on_arrays(partial(recurrent, cell="LSTM", call="step")),
    "int8": on_arrays(partial(recurrent, quantised="int8")),
    "int16": on_arrays(partial(recurrent, quantised="int16")),
    "int8_linear": Family(dense),
    "int8_frozen": Family(layer),
    "torch_frame": Family(partial(recurrent, call="step"), "cyops_torch", "torch_modules"),
    "ctc_loss": Family(partial(paired, width=5000, size=20)),
    "ctc_greedy_decode": Family(partial(paired, width=5000)),
    "ctc_align": Family(partial(paired, size=20)),
    "beam_search": Family(tagged),
    "crf_marginals": Family(tagged),
    "crf_decode": Family(tagged),
    "row_conv_stream": Family(partial(paired, taps=65)),
    "conv1d_stream": Family(conv1d),
    **{name: Family(paired) for name in ("pack", "unpack", "pad", "unpad")},
    **{name: Family(paired) for name in ("to_bfloat16", "from_bfloat16")},
}
BACKWARD = {
    "rounded_training": on_arrays(partial(recurrent, precision="int16")),
    "ctc_loss_and_grad": on_arrays(ctc),
    "torch_ctc": Family(ctc, "cyops_torch", "torch_modules"),
}
FAMILIES = BOTH_PASSES | FORWARD | BACKWARD


def is_quantised(case: Case) -> bool:
    return case.group.startswith(("int8", "int16"))


def drawn(name: str, seed: int, count: int) -> Iterator[Case]:
    """Yield `count` shapes of a family, in each of its passes. Its name is their group."""
    draw = Draw(np.random.default_rng([seed, crc32(name.encode())]))
    passes = [False, True] if name in BOTH_PASSES else [name in BACKWARD]
    while count:
        try:
            case = replace(FAMILIES[name].draw(draw), group=name)
        except TooLargeError:
            continue
        count -= 1
        has_float64 = not (is_quantised(case) or name.endswith("bfloat16"))
        dtype = "float64" if has_float64 and count % 3 == 1 else "float32"
        yield from (replace(case, gradient=gradient, dtype=dtype) for gradient in passes)
