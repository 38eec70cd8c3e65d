"""Layers of four libraries that loop over a cell of their own, with only that loop replaced.

A work is a library, a pass, and the batch, steps and units.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from cyops.torch import scan
from perf.contenders import Entry

LIBRARIES = ("speechbrain", "pypots", "ncps", "neuralhydrology")
VERSION = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
FEATURES = 20

# A layer, its own call, and the same call by `scan`.
Layer = tuple[torch.nn.Module, Callable[[], Tensor], Callable[[], Tensor]]


def speechbrain(x: Tensor, units: int) -> Layer:
    from speechbrain.nnet.RNN import LiGRU_Layer

    layer = LiGRU_Layer(FEATURES, units, 1, len(x), dropout=0.1)

    def step(mask: Tensor, h: Tensor, projected: Tensor) -> Any:
        candidate, update = (projected + layer.u(h)).chunk(2, 1)
        h = torch.lerp(layer.act(candidate) * mask, h, update.sigmoid())
        return h, h

    def steps(projected: Tensor, h: Tensor) -> Tensor:
        return scan(
            partial(step, layer._sample_drop_mask(projected)), h, projected, batch_first=True
        )[1]

    def scanned() -> Tensor:
        layer._ligru_cell = steps
        return layer(x)

    return layer, partial(layer, x), scanned


def pypots(x: Tensor, units: int) -> Layer:
    from pypots.nn.modules.grud import BackboneGRUD

    layer, mean = BackboneGRUD(x.shape[1], FEATURES, units), x.mean((0, 1))
    seen, gaps, last_seen = (torch.rand_like(x) < 0.7).float(), torch.rand_like(x), x.roll(1, 1)

    def step(h: Tensor, inputs: Any) -> Any:
        values, is_seen, gap, last = inputs
        h, trust = h * layer.temp_decay_h(gap), layer.temp_decay_x(gap)
        filled = is_seen * values + (1 - is_seen) * (trust * last + (1 - trust) * mean)
        return layer.rnn_cell(torch.cat([filled, h, is_seen], 1), h), h

    def scanned() -> Tensor:
        return scan(step, x.new_zeros(len(x), units), (x, seen, gaps, last_seen), batch_first=True)[
            1
        ]

    return layer, lambda: layer(x, seen, gaps, mean, last_seen)[0], scanned


def ncps(x: Tensor, units: int) -> Layer:
    from ncps.torch import CfC

    layer = CfC(FEATURES, units)

    def step(h: Tensor, inputs: Tensor) -> Any:
        y, h = layer.rnn_cell(inputs, h, 1.0)
        return h, layer.fc(y)

    return (
        layer,
        lambda: layer(x)[0],
        lambda: scan(step, x.new_zeros(len(x), units), x, batch_first=True)[1],
    )


def neuralhydrology(x: Tensor, units: int) -> Layer:
    from neuralhydrology.modelzoo.ealstm import EALSTM
    from neuralhydrology.utils.config import Config

    names = [f"x{number}" for number in range(FEATURES)]
    inputs = {"dynamic_inputs": names, "static_attributes": names, "target_variables": ["flow"]}
    options = {"model": "ealstm", "head": "regression", "output_activation": "linear"}
    sizes = {"hidden_size": units, "seq_length": x.shape[1], "output_dropout": 0.0}
    layer = EALSTM(Config(inputs | options | sizes))
    data = {"x_d": dict(zip(names, x.split(1, 2), strict=True)), "x_s": x[:, 0]}

    def scanned() -> Tensor:
        dynamic, static = layer.embedding_net(data, concatenate_output=False)
        gate, zeros = layer.input_gate(static).sigmoid(), x.new_zeros(len(x), units)
        _, (h, _) = scan(
            lambda state, x: [layer._cell(x, gate, state)] * 2, (zeros, zeros), dynamic
        )
        return layer.head(layer.dropout(h.transpose(0, 1)))["y_hat"]

    return layer, lambda: layer(data)["y_hat"], scanned


def entries(case: tuple[str, str], threads: int) -> Iterator[Entry]:
    work, variant = case
    name, task, sizes = work.replace(",", "").split()
    batch, steps, units = map(int, sizes.split("x"))
    warnings.filterwarnings("ignore", "(?!cyops)")
    torch.manual_seed(0)
    layer, own, scanned = globals()[name](torch.randn(batch, steps, FEATURES), units)
    forward = own if variant == "stock" else scanned
    layer.train(task == "training")

    def train() -> Tensor:
        layer.zero_grad()
        forward().square().mean().backward()
        return torch.cat([weight.grad.flatten() for weight in layer.parameters()])

    call = train if task == "training" else torch.inference_mode()(forward)
    yield Entry(variant, call, lambda y: {"y": y.numpy()})
