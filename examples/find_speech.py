"""Finds the speech in a 16 kHz WAV file with Silero VAD, and plots it. Needs no PyTorch.

    pip install matplotlib safetensors
    pip download --no-deps silero-vad==6.3
    python -m zipfile -e silero_vad-6.3-py3-none-any.whl silero
    python examples/find_speech.py silero/silero_vad/data/silero_vad_16k.safetensors talk.wav

The model is the Silero Team's, under the MIT licence. All its layers run in cyops, so a
probability has the same bits however the audio is cut or batched, on any number of threads.
"""

import argparse
import wave
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

import cyops

Array = NDArray[Any]

RATE = 16000
FRAME = 512  # samples for each probability: 32 ms
CONTEXT = 64  # earlier samples that a frame also sees
MIRRORED = 64  # samples that are reflected at a frame's end
BLOCK = 1024  # frames at a time, which bounds the memory for the features
STARTS_ABOVE, ENDS_BELOW = 0.5, 0.35


def read_wav(path: str) -> Array:
    """The mean of the channels, between -1 and 1."""
    advice = f"convert it with: ffmpeg -i {path} -ar {RATE} -ac 1 converted.wav"
    try:
        with wave.open(path) as file:
            channels, width, rate, count = file.getparams()[:4]
            data = file.readframes(count)
    except (wave.Error, EOFError) as error:
        reason = str(error) or "it ends early"
        raise ValueError(f"{path} must be a plain PCM WAV file ({reason}); {advice}") from error
    if rate != RATE or width > 4:
        got = f"{rate} Hz and {8 * width} bits"
        raise ValueError(f"{path} must have {RATE} Hz and up to 32 bits, got {got}; {advice}")
    count = len(data) // (channels * width)
    if not count:
        raise ValueError(f"{path} holds no samples")
    words = np.zeros((count * channels, 4), np.uint8)  # each sample in the high bytes of an int32
    words[:, -width:] = np.frombuffer(data, np.uint8, len(words) * width).reshape(-1, width)
    if width == 1:
        words[:, -1] ^= 0x80  # 8-bit samples alone are unsigned
    return words.view("<i4").reshape(count, channels).mean(axis=1, dtype=np.float32) / 2.0**31


def read_weights(path: str) -> dict[str, Array]:
    try:
        weights = load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} must be silero_vad_16k.safetensors: {error}") from error
    if "stft_conv.weight" not in weights:
        raise ValueError(f"{path} must be silero_vad_16k.safetensors: it has no stft_conv.weight")
    return weights


def frames_of(audio: Array) -> Array:
    """(frames, CONTEXT + FRAME), with silence before and after the audio."""
    padded = np.pad(audio, (CONTEXT, -len(audio) % FRAME))
    return sliding_window_view(padded, CONTEXT + FRAME)[::FRAME]


class Silero:
    """A magnitude spectrum, four convolutions, an LSTM and a sigmoid."""

    def __init__(self, weights: dict[str, Array]) -> None:
        conv = partial(cyops.Conv1d.from_torch, weights)
        self.fourier = conv(prefix="stft_conv.", stride=128)
        self.encoder = [
            conv(prefix=f"conv{number}.", stride=stride, padding=1, activation="relu")
            for number, stride in enumerate((1, 2, 2, 1), 1)
        ]
        self.lstm = cyops.LSTM.from_torch(weights, prefix="lstm_cell.")
        self.head = conv(prefix="final_conv.", activation="sigmoid")

    def features(self, frames: Array) -> Array:
        """The LSTM's input, (frames, 128). To the convolutions, each frame is a sequence."""
        mirrored = np.concatenate((frames, frames[:, -2 : -2 - MIRRORED : -1]), axis=1)
        x, _ = self.fourier(mirrored[..., None], batch_first=True)
        x *= x
        bins = x.shape[-1] // 2  # the real parts, and then the imaginary ones
        x = np.sqrt(x[..., :bins] + x[..., bins:])
        for conv in self.encoder:
            x, _ = conv(x, batch_first=True)
        return x[:, 0]

    def probabilities(self, outputs: Array) -> Array:
        return self.head(np.maximum(outputs, 0))[0][:, 0]

    def step(self, frames: Array, state: tuple[Array, Array]) -> Array:
        """For the next frame of each live stream. `state` starts as `lstm.zero_state(streams)`."""
        return self.probabilities(self.lstm.step(self.features(frames), state))


def speech_probabilities(weights: dict[str, Array], audio: Array) -> Array:
    """One for each frame of a recording."""
    model = Silero(weights)
    frames, state, parts = frames_of(audio), None, []
    for start in range(0, len(frames), BLOCK):
        y, state = model.lstm(model.features(frames[start : start + BLOCK]), state=state)
        parts.append(model.probabilities(y))
    return np.concatenate(parts)


def speech_spans(probabilities: Array, seconds: float) -> list[tuple[float, float]]:
    """Starts and ends in seconds. Two thresholds keep a wavering probability from splitting one."""
    edges: list[float] = []
    for frame, probability in enumerate(probabilities):
        speaking = len(edges) % 2
        if probability < ENDS_BELOW if speaking else probability > STARTS_ABOVE:
            edges.append(frame * FRAME / RATE)
    return list(zip(edges[::2], [*edges[1::2], seconds], strict=False))


def plot(audio: Array, probabilities: Array, spans: list[tuple[float, float]]) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    starts = np.arange(0, len(audio), max(1, len(audio) // 4000))
    lows, highs = np.minimum.reduceat(audio, starts), np.maximum.reduceat(audio, starts)
    above.fill_between(starts / RATE, lows, highs, color="0.25", linewidth=0.5)
    above.set(title="Speech (shaded) found by Silero VAD", ylabel="Amplitude")
    below.stairs(probabilities, np.arange(len(probabilities) + 1) * FRAME / RATE, baseline=None)
    below.set(xlabel="Seconds", xlim=(0, len(audio) / RATE))
    below.set(ylabel="Probability of speech", ylim=(-0.05, 1.05))
    for axes in (above, below):
        for start, end in spans:
            axes.axvspan(start, end, color="tab:green", alpha=0.2, linewidth=0, zorder=0)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("weights", help="the path of silero_vad_16k.safetensors")
    parser.add_argument("wav", help="a PCM WAV file at 16 kHz")
    parser.add_argument("--plot", default="speech.png", help="the picture to write (speech.png)")
    arguments = parser.parse_args()
    try:
        audio = read_wav(arguments.wav)
        probabilities = speech_probabilities(read_weights(arguments.weights), audio)
        spans = speech_spans(probabilities, len(audio) / RATE)
        print("\n".join(f"speech from {a:.2f} to {b:.2f} s" for a, b in spans) or "no speech")
        plot(audio, probabilities, spans).savefig(arguments.plot)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"wrote {arguments.plot}")


if __name__ == "__main__":
    main()
