"""Three published models' weights, and real input for them. The tests use these too.

    pip download --no-deps -d wheels silero-vad==6.3 resemblyzer==0.1.4 g2p-en==2.1.0
    apt-get install pocketsphinx-testdata
    export CYOPS_TEST_WHEELS=wheels

Only data is read from the wheels. The speech is LibriVox's, and CMU Sphinx's own.
"""

import io
import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime  # type: ignore[import-untyped]
import safetensors.numpy
import torch

from examples.find_speech import frames_of, read_wav
from perf.cases import Arrays

SPEECH = Path("/usr/share/pocketsphinx/test/data")
SILERO_ONNX = "silero_vad/data/silero_vad_16k_sequence.onnx"
START_PHONE, END_PHONE = 2, 3


def published(name: str) -> bytes:
    """Read a file in the wheel of the package that its path starts with."""
    folder, package = Path(os.environ["CYOPS_TEST_WHEELS"]), name.partition("/")[0]
    wheels = [path for path in folder.glob("*.whl") if path.name.lower().startswith(package)]
    if len(wheels) != 1:
        raise FileNotFoundError(f"{folder} must hold one wheel of {package}, got {len(wheels)}")
    with zipfile.ZipFile(wheels[0]) as wheel:
        return wheel.read(name)


def recordings(speakers: Sequence[str] = ("librivox", "cards")) -> list[np.ndarray]:
    """Five for each speaker."""
    paths = [path for name in speakers for path in sorted((SPEECH / name).glob("*.wav"))]
    if not paths:
        raise FileNotFoundError(f"{SPEECH} must hold the recordings of pocketsphinx-testdata")
    return [read_wav(str(path)) for path in paths]


def silero_weights() -> Arrays:
    return safetensors.numpy.load(published("silero_vad/data/silero_vad_16k.safetensors"))


def silero_in_onnx_runtime(audio: np.ndarray) -> Arrays:
    """Return its probabilities of speech, and its LSTM's x, y, h and c."""
    model = onnx.load_from_string(published(SILERO_ONNX))
    (node,) = [node for node in model.graph.node if node.op_type == "LSTM"]
    inner = {"x": node.input[0], "y": node.output[0]}
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner.values()))
    names = inner | {"probabilities": "speech_probs", "h": "hn", "c": "cn"}
    zeros = np.zeros((1, 1, 128), np.float32)
    values = onnxruntime.InferenceSession(model.SerializeToString()).run(
        list(names.values()), {"input": frames_of(audio).copy(), "h": zeros, "c": zeros}
    )
    return dict(zip(names, values, strict=True))


def resemblyzer_weights() -> Arrays:
    file = io.BytesIO(published("resemblyzer/pretrained.pt"))
    tensors = torch.load(file, map_location="cpu", weights_only=True)["model_state"]
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def mel_pieces(audio: np.ndarray) -> list[np.ndarray]:
    """Resemblyzer's input: the power in 40 of Slaney's mel bands, of 25 ms every 10 ms.

    It is used in pieces of 160 frames.
    """
    audio = audio * max(1, 10 ** (-30 / 20) / np.sqrt(np.mean(audio**2)))
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(audio, 200), 400)[::160]
    power = np.abs(np.fft.rfft(frames * np.hanning(401)[:-1])) ** 2
    step = np.log(6.4) / 27  # above 1 kHz, which is 15 mels
    mels = np.linspace(0, 15 + np.log(8) / step, 42)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    bands = [
        np.interp(np.arange(201) * 40, edges[k : k + 3], [0, 2 / (edges[k + 2] - edges[k]), 0])
        for k in range(40)
    ]
    mel = (power @ np.transpose(bands)).astype(np.float32)
    return [mel[t : t + 160] for t in range(0, len(mel), 160)]


def g2p_weights() -> tuple[Arrays, Arrays, Arrays]:
    """Return all its arrays, and its encoder's and its decoder's in PyTorch's names."""
    with np.load(io.BytesIO(published("g2p_en/checkpoint20.npz"))) as file:
        arrays = dict(file)
    encoder, decoder = (
        {
            f"{kind}_{side}_l0": arrays[f"{part}_{kind[0]}_{side}"]
            for kind in ("weight", "bias")
            for side in ("ih", "hh")
        }
        for part in ("enc", "dec")
    )
    return arrays, encoder, decoder


def g2p_words() -> list[str]:
    """Return the words of its list of homographs."""
    text = published("g2p_en/homographs.en").decode()
    return sorted({word.lower() for word in re.findall(r"^([A-Z]+)\|", text, re.MULTILINE)})


def g2p_letters(word: str) -> list[int]:
    return [ord(letter) - ord("a") + 3 for letter in word] + [2]  # 2 ends it
