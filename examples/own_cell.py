"""Train a cell that cyops does not have, by `cyops.torch.scan` and by a plain loop, and time both.

    pip download --no-deps aeon==1.6.0
    python examples/own_cell.py aeon-1.6.0-py3-none-any.whl

The cell is a light GRU with layer norm and recurrent dropout. It tells nine speakers apart, on the
data that japanese_vowels.py describes. This needs PyTorch and matplotlib.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from japanese_vowels import FEATURES, SPEAKERS, read_utterances
from matplotlib.figure import Figure
from torch import Tensor, nn

import cyops.torch

UNITS, BATCH, RATE, NOISE = 64, 32, 0.01, 1.0
Batch = tuple[Tensor, Tensor, Tensor]  # padded utterances, their lengths and their speakers


def plain_loop(step: Callable[..., Any], state: Tensor, xs: Tensor, *, lengths: Tensor) -> Any:
    """What a program does without `scan`. It computes the padding too, and then masks it."""
    is_on = (torch.arange(len(xs))[:, None] < lengths).unsqueeze(2)
    ys = []
    for x in xs.unbind(0):
        state, y = step(state, x)
        ys.append(y)
    return None, torch.stack(ys) * is_on


class Classifier(nn.Module):
    def __init__(self, scan: Callable[..., Any]) -> None:
        super().__init__()
        self.scan = scan
        self.input, self.recurrent = nn.Linear(FEATURES, 2 * UNITS), nn.Linear(UNITS, 2 * UNITS)
        self.norm, self.dropout = nn.LayerNorm(2 * UNITS), nn.Dropout(0.2)
        self.output = nn.Linear(UNITS, SPEAKERS)

    def forward(self, xs: Tensor, lengths: Tensor) -> Tensor:
        start = torch.zeros(len(lengths), UNITS)
        mask = self.dropout(torch.ones_like(start))  # drawn once, and used at every step

        def step(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            candidate, update = self.norm(x + self.recurrent(h)).chunk(2, 1)
            h = torch.lerp(candidate.tanh() * mask, h, update.sigmoid())
            return h, h

        _, ys = self.scan(step, start, self.input(xs), lengths=lengths)
        return self.output(ys.sum(0) / lengths[:, None])


def as_batch(utterances: Sequence[np.ndarray], speakers: np.ndarray, frames: np.ndarray) -> Batch:
    """Standardised by the mean and deviation of `frames`."""
    parts = [torch.from_numpy((x - frames.mean(0)) / frames.std(0)) for x in utterances]
    return (
        nn.utils.rnn.pad_sequence(parts),
        torch.tensor([*map(len, parts)]),
        torch.tensor(speakers),
    )


def train(name: str, model: Classifier, data: Batch, steps: int) -> list[tuple[float, float]]:
    """The seconds that have passed after each step, and its loss."""
    optimiser = torch.optim.Adam(model.parameters(), RATE, foreach=True)
    xs, lengths, speakers = data
    start, history = time.perf_counter(), []
    for step in range(1, steps + 1):
        picks = torch.randint(len(speakers), (BATCH,))
        x = xs[: lengths[picks].max(), picks]
        logits = model(x + NOISE * torch.randn_like(x), lengths[picks])
        loss = nn.functional.cross_entropy(logits, speakers[picks])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        history.append((time.perf_counter() - start, loss.item()))
        if step % 100 == 0 or step == steps:
            recent = np.mean([loss for _, loss in history[-100:]])
            print(f"{name}: step {step:4}  loss {recent:6.3f}  {history[-1][0]:5.1f} s", flush=True)
    return history


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("wheel", help="the downloaded aeon wheel")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--plot", default="own_cell.png", help="where to save the losses")
    options = parser.parse_args()

    parts = [read_utterances(options.wheel, part) for part in ("TRAIN", "TEST")]
    training, (xs, lengths, speakers) = [as_batch(*p, np.concatenate(parts[0][0])) for p in parts]
    figure, results = Figure(layout="constrained"), []
    axes = figure.add_subplot(xlabel="Seconds of training", ylabel="Loss")
    for name, scan in [("plain loop", plain_loop), ("scan", cyops.torch.scan)]:
        torch.manual_seed(0)
        model = Classifier(scan)
        seconds, losses = zip(*train(name, model, training, options.steps), strict=True)
        with torch.no_grad():
            right = model.eval()(xs, lengths).argmax(1) == speakers
        results.append(f"{name}: accuracy {right.float().mean():.1%}, in {seconds[-1]:.2f} s")
        axes.plot(seconds, losses, label=name, linewidth=1)
    axes.legend()
    figure.savefig(options.plot)
    print(*results, f"the losses are in {options.plot}", sep="\n")


if __name__ == "__main__":
    main()
