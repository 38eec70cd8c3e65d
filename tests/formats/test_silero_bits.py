"""All of Silero VAD keeps its bits. Skipped without its wheel: see perf/published.py."""

import os

import numpy as np
import pytest
from support import assert_close, assert_same_bits, assert_same_on_any_threads

if not os.environ.get("CYOPS_TEST_WHEELS"):
    pytest.skip("CYOPS_TEST_WHEELS names no folder of published models", allow_module_level=True)

import onnxruntime

from perf import published

STREAMS, FRAMES = 200, 6


def test_alone_among_200_streams_and_on_any_threads(example):
    find_speech, weights = example("find_speech"), published.silero_weights()
    model, speech = find_speech.Silero(weights), np.concatenate(published.recordings())
    audio = np.resize(speech, (STREAMS, FRAMES * find_speech.FRAME))
    frames = np.stack([find_speech.frames_of(stream) for stream in audio], axis=1)

    def live(streams):
        state = model.lstm.zero_state(len(audio[streams]))
        return np.stack([model.step(frame[streams], state) for frame in frames], axis=1)

    together = live(slice(None))
    assert together.min() < 0.1 < 0.9 < together.max()
    assert_same_on_any_threads(lambda: live(slice(None)))
    assert_same_bits(np.concatenate([live([n]) for n in range(STREAMS)]), together)
    assert_same_bits(live(slice(5, 21)), together[5:21])
    assert_same_bits(find_speech.speech_probabilities(weights, audio[7]), together[7])

    session = onnxruntime.InferenceSession(published.published("silero_vad/data/silero_vad.onnx"))
    state = np.zeros((2, STREAMS, 128), np.float32)
    for frame, got in zip(frames, together.T, strict=True):
        want, state = session.run(None, {"input": frame, "state": state, "sr": np.array(16000)})
        assert_close(got, want[:, 0], 5e-5)
