"""The example, with a stand-in for wav2vec2."""

import sys
import wave

import numpy as np
import pytest
from support.ngrams import SMALL


@pytest.mark.parametrize("options", [["--lm", "lm.arpa", "--hotwords", "AB"], ["--text", "A Ab"]])
def test_the_example_prints_and_plots_word_times(example, tmp_path, monkeypatch, capsys, options):
    pytest.importorskip("matplotlib")
    pytest.importorskip("safetensors")
    transcribe = example("transcribe")

    class Model:
        vocab = ("<pad>", "|", "a", "b", *"nïve")

        def __call__(self, audio):
            path = np.zeros(len(audio) // 320, int)
            path[[10, 11, 20, 395, 405]] = 2, 2, 1, 2, 3
            return 30.0 * np.eye(8)[path]

    with wave.open(str(tmp_path / "talk.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(2 * 16000 * 9))
    (tmp_path / "lm.arpa").write_text(SMALL, "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transcribe, "Wav2Vec2", Model)
    monkeypatch.setattr(sys, "argv", ["", "talk.wav", *options])
    transcribe.main()
    assert capsys.readouterr().out.splitlines() == [
        "a ab",
        "  0.20 to   0.24 s  100%  a",
        "  7.90 to   8.12 s  100%  ab",
        "wrote words.png",
    ]
    assert (tmp_path / "words.png").read_bytes().startswith(b"\x89PNG")
