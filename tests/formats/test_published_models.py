"""The recurrent layers of three published models, on real input. Skipped without their wheels.

    pip download --no-deps -d wheels silero-vad==6.3 resemblyzer==0.1.4 g2p-en==2.1.0
    apt-get install pocketsphinx-testdata
    CYOPS_TEST_WHEELS=wheels pytest -s tests/formats/test_published_models.py

Only weights are read from the wheels. -s shows the errors. The speech is LibriVox's.
"""

import io
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import leaves

import cyops

if not os.environ.get("CYOPS_TEST_WHEELS"):
    pytest.skip("CYOPS_TEST_WHEELS names no folder of published models", allow_module_level=True)

import onnx
import onnxruntime
import safetensors.numpy
import torch

WHEELS = Path(os.environ["CYOPS_TEST_WHEELS"])
SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox")
BOUND = 5e-5


def published(name):
    """A file in the wheel of the package that its path starts with."""
    package = name.partition("/")[0]
    wheels = [path for path in WHEELS.glob("*.whl") if path.name.lower().startswith(package)]
    assert len(wheels) == 1, f"{WHEELS} must hold one wheel of {package}"
    with zipfile.ZipFile(wheels[0]) as wheel:
        return wheel.read(name)


def check(title, **pairs):
    """Errors are absolute, but relative to the largest value if that is over 1, as c can be."""
    errors = {}
    for name, pair in pairs.items():
        got, want = leaves(pair)
        assert got.size == want.size
        errors[name] = np.abs(got.ravel() - want.ravel()).max() / max(1, np.abs(want).max())
    print(f"\n{title}:", ", ".join(f"{name} {error:.1e}" for name, error in errors.items()))
    assert all(error <= BOUND for error in errors.values())


@pytest.fixture
def find_speech(example):
    return example("find_speech")


@pytest.fixture
def recordings(find_speech):
    paths = sorted(SPEECH.glob("*.wav"))
    assert paths, f"{SPEECH} must hold the recordings of pocketsphinx-testdata"
    return [find_speech.read_wav(str(path)) for path in paths]


def test_silero_vad(find_speech, recordings, tmp_path):
    path = tmp_path / "vad.onnx"
    path.write_bytes(published("silero_vad/data/silero_vad_16k_sequence.onnx"))
    weights = safetensors.numpy.load(published("silero_vad/data/silero_vad_16k.safetensors"))
    model = onnx.load(path)
    (node,) = [node for node in model.graph.node if node.op_type == "LSTM"]
    inner = [node.input[0], node.output[0]]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    audio, zeros = np.concatenate(recordings), np.zeros((1, 1, 128), np.float32)
    probabilities, h, c, x, y = onnxruntime.InferenceSession(model.SerializeToString()).run(
        ["speech_probs", "hn", "cn", *inner],
        {"input": find_speech.frames_of(audio).copy(), "h": zeros, "c": zeros},
    )
    assert probabilities.min() < 0.1 < 0.9 < probabilities.max()

    layers = {
        "load_onnx": cyops.load_onnx(path)[node.name],
        "from_torch": cyops.LSTM.from_torch(weights, prefix="lstm_cell."),
    }
    for way, layer in layers.items():
        got, (got_h, got_c) = layer(x)
        check(f"Silero VAD, {way}, {len(x)} frames", y=(got, y), h=(got_h, h), c=(got_c, c))
    got = find_speech.speech_probabilities(weights, audio)
    check("find_speech.py", probabilities=(got, probabilities))


def mel_spectrogram(audio):
    """Resemblyzer's input: the power in 40 of Slaney's mel bands, of 25 ms every 10 ms."""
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
    return (power @ np.transpose(bands)).astype(np.float32)


def reference(module, weights, x, lengths, state=None):
    """PyTorch in float64 on a ragged batch."""
    module.double().requires_grad_(False)
    module.load_state_dict({name: torch.as_tensor(value) for name, value in weights.items()})
    rnn, sequences = torch.nn.utils.rnn, torch.tensor(x).double().split(lengths)
    y, final = module(rnn.pack_sequence(sequences, enforce_sorted=False), state)
    return torch.cat(rnn.unpack_sequence(y)), final


def test_resemblyzer(recordings):
    file = io.BytesIO(published("resemblyzer/pretrained.pt"))
    weights = torch.load(file, map_location="cpu", weights_only=True)["model_state"]
    mels = [mel_spectrogram(audio) for audio in recordings]
    pieces = [mel[t : t + 160] for mel in mels for t in range(0, len(mel), 160)]  # as it is used
    x, lengths = np.concatenate(pieces), [len(piece) for piece in pieces]
    own = {name[5:]: value for name, value in weights.items() if name.startswith("lstm.")}
    y, (h, c) = reference(torch.nn.LSTM(40, 256, 3), own, x, lengths)
    got, (got_h, got_c) = cyops.LSTM.from_torch(weights, prefix="lstm.")(x, lengths)
    check(f"Resemblyzer, {len(x)} frames", y=(got, y), h=(got_h, h), c=(got_c, c))


def test_g2p_en():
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
    module = torch.nn.GRU(arrays["enc_w_ih"].shape[1], arrays["enc_w_hh"].shape[1])
    words = ["cat", "recurrent", "a", "phoneme", "thoroughly", "antidisestablishmentarianism"]
    letters = [[ord(letter) - ord("a") + 3 for letter in word] + [2] for word in words]  # 2 ends it
    x, lengths = arrays["enc_emb"][np.concatenate(letters)], [len(word) for word in letters]
    y, h = reference(module, encoder, x, lengths)
    got, state = cyops.GRU.from_torch(encoder)(x, lengths)
    check("g2p-en, encoder", y=(got, y), h=(state, h))

    layer, phones, steps = cyops.GRU.from_torch(decoder), [np.full(len(words), 2)], []
    for _ in range(20):
        steps.append(layer.step(arrays["dec_emb"][phones[-1]], state))
        phones.append((steps[-1] @ arrays["fc_w"].T + arrays["fc_b"]).argmax(axis=1))
    spoken = np.transpose(phones)
    assert spoken[0, :5].tolist() == [2, 45, 8, 60, 3]  # start, K, AE1, T, end
    y, _ = reference(module, decoder, arrays["dec_emb"][spoken[:, :-1].ravel()], 20, h)
    check("g2p-en, decoder", y=(np.stack(steps, axis=1), y))
