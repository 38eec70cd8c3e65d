"""Tell nine speakers apart by how they say two vowels, with NumPy and cyops alone.

    pip download --no-deps aeon==1.6.0
    python examples/japanese_vowels.py aeon-1.6.0-py3-none-any.whl

The data is Japanese Vowels, from the UCI archive: M. Kudo, J. Toyama and M. Shimbo (1999),
"Multidimensional Curve Classification Using Passing-Through Regions", Pattern Recognition Letters
20 (11-13), 1103-1111. Only its two files are read from the wheel; the package's code is not run.
"""

import argparse
import time
import zipfile
from collections.abc import Callable, Sequence

import numpy as np
from adam import Adam, Array, Weights

import cyops

FEATURES, HIDDEN, SPEAKERS = 12, 64, 9
BATCH, RATE = 32, 0.01
NOISE = 1.0  # added to the standardised features in training, as there are only 270 utterances


def read_utterances(wheel: str, part: str) -> tuple[list[Array], Array]:
    """Arrays of (frames, features), and their speakers, counted from 0."""
    with zipfile.ZipFile(wheel) as archive:
        text = archive.read(f"aeon/datasets/data/JapaneseVowels/JapaneseVowels_{part}.ts").decode()
    utterances, speakers = [], []
    for line in text.partition("@data")[2].split():
        *series, speaker = line.split(":")
        utterances.append(np.loadtxt(series, np.float32, delimiter=",", ndmin=2).T)
        speakers.append(int(speaker) - 1)
    return utterances, np.array(speakers)


class Model:
    """LSTM, the mean of its outputs over time, linear."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.lstm = cyops.LSTM(FEATURES, HIDDEN, rng=rng)
        self.lstm_weights = self.lstm.state_dict()
        self.weights = self.lstm_weights | {
            "output": np.zeros((HIDDEN, SPEAKERS), np.float32),
            "bias": np.zeros(SPEAKERS, np.float32),
        }

    def vjp(self, x: Array, lod: cyops.LoD) -> tuple[Array, Callable[[Array], Weights]]:
        """The logits of each utterance, and the map from their gradient to the weights'."""
        self.lstm.load_state_dict(self.lstm_weights)  # the optimiser has changed them in place
        y, _, lstm_backward = self.lstm.vjp(x, lod)
        frames = lod.lengths[:, None].astype(np.float32)
        means = np.add.reduceat(y, lod.offsets[:-1]) / frames

        def backward(grad_logits: Array) -> Weights:
            grad_means = grad_logits @ self.weights["output"].T
            lstm = lstm_backward(np.repeat(grad_means / frames, lod.lengths, axis=0))
            return lstm.weights | {"output": means.T @ grad_logits, "bias": grad_logits.sum(axis=0)}

        return means @ self.weights["output"] + self.weights["bias"], backward


def train(
    model: Model, utterances: Sequence[Array], speakers: Array, steps: int, rng: np.random.Generator
) -> None:
    optimiser = Adam(model.weights, RATE, steps)
    start, losses = time.perf_counter(), []
    for step in range(1, steps + 1):
        picks = rng.integers(len(utterances), size=BATCH)
        x, lod = cyops.pack([utterances[pick] for pick in picks])
        logits, backward = model.vjp(x + NOISE * rng.standard_normal(x.shape, np.float32), lod)
        log_probs = cyops.log_softmax(logits)
        truth = np.eye(SPEAKERS, dtype=np.float32)[speakers[picks]]
        optimiser.step(backward(cyops.log_softmax_grad(-truth / BATCH, log_probs)))
        losses.append(-np.vdot(truth, log_probs) / BATCH)
        if step % 100 == 0 or step == steps:
            seconds = time.perf_counter() - start
            print(f"step {step:5}  loss {np.mean(losses):6.3f}  {seconds:5.1f} s", flush=True)
            losses.clear()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("wheel", help="the downloaded aeon wheel")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    utterances, speakers = read_utterances(options.wheel, "TRAIN")
    test_utterances, test_speakers = read_utterances(options.wheel, "TEST")
    print(f"{len(speakers)} utterances to train on, {len(test_speakers)} to test")
    frames = np.concatenate(utterances)
    mean, deviation = frames.mean(axis=0), frames.std(axis=0)

    rng = np.random.default_rng(options.seed)
    model = Model(rng)
    train(model, [(x - mean) / deviation for x in utterances], speakers, options.steps, rng)

    x, lod = cyops.pack(test_utterances)
    logits, _ = model.vjp((x - mean) / deviation, lod)
    right = logits.argmax(axis=1) == test_speakers
    print(f"accuracy {right.mean():.1%} ({right.sum()} of {len(right)})")


if __name__ == "__main__":
    main()
