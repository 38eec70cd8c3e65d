"""The speech example with made-up weights. test_published_models.py runs it with the real ones."""

import sys
import wave

import numpy as np
import pytest
from support import assert_same_bits

import cyops

pytest.importorskip("matplotlib")
save_file = pytest.importorskip("safetensors.numpy").save_file


@pytest.fixture
def find_speech(example):
    return example("find_speech")


@pytest.fixture
def weights(rng):
    shapes = {
        "stft_conv": (10, 1, 256), "conv1": (4, 5, 3), "conv2": (4, 4, 3), "conv3": (4, 4, 3),
        "conv4": (4, 4, 3), "final_conv": (1, 6, 1),
    }  # fmt: skip
    weights = {f"lstm_cell.{k[:-3]}": v for k, v in cyops.LSTM(4, 6, rng=0).state_dict().items()}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = rng.normal(0, 0.3, shape).astype(np.float32)
        weights[f"{name}.bias"] = np.ones(shape[0], np.float32)
    return weights


@pytest.fixture
def run(find_speech, weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(weights, "weights")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["find_speech", *arguments])
        find_speech.main()

    return run


def write_wav(path, data, channels=1, width=2, rate=16000):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(data)


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_every_sample_width_in_stereo(find_speech, tmp_path, width):
    full = 2 ** (8 * width - 1)
    samples = [int(full * v) + 128 * (width == 1) for v in (-1, -1, 0.5, 0, 0, -0.25)]
    data = b"".join(sample.to_bytes(width, sys.byteorder, signed=width > 1) for sample in samples)
    write_wav(tmp_path / "a.wav", data, 2, width)
    assert find_speech.read_wav(str(tmp_path / "a.wav")).tolist() == [-1, 0.25, -0.125]


def test_the_state_carries_between_blocks(find_speech, weights, rng, monkeypatch):
    audio = rng.uniform(-1, 1, 5000).astype(np.float32)
    whole = find_speech.speech_probabilities(weights, audio)
    assert whole.shape == (10,)
    monkeypatch.setattr(find_speech, "BLOCK", 3)
    assert_same_bits(find_speech.speech_probabilities(weights, audio), whole)


def test_spans_use_two_thresholds_and_end_with_the_audio(find_speech):
    spans = find_speech.speech_spans([0.4, 0.6, 0.4, 0.3, 0.4, 0.9], 0.17)
    assert spans == [(0.032, 0.096), (0.16, 0.17)]


def test_one_sample_gets_a_plot(run, tmp_path, capsys):
    write_wav("a.wav", bytes(2))
    run("weights", "a.wav")
    assert capsys.readouterr().out.endswith("wrote speech.png\n")
    assert (tmp_path / "speech.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("weights", "cd.wav"), "got 44100 Hz and 16 bits; convert it"),
        (("weights", "empty.wav"), "empty.wav holds no samples"),
        (("weights", "weights"), "weights must be a plain PCM WAV file"),
        (("weights", "absent.wav"), "absent.wav"),
        (("a.wav", "a.wav"), "a.wav must be silero_vad_16k.safetensors"),
    ],
)
def test_unsuitable_files_are_explained(run, capsys, arguments, message):
    write_wav("a.wav", bytes(2))
    write_wav("cd.wav", bytes(2), rate=44100)
    write_wav("empty.wav", b"")
    with pytest.raises(SystemExit):
        run(*arguments)
    assert message in capsys.readouterr().err
