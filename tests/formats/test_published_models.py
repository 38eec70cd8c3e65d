"""The recurrent layers of three published models, on real input. Skipped without their wheels.

perf/published.py says what to download. `pytest -s` shows the errors.
"""

import os

import numpy as np
import pytest
from support import leaves
from threadpoolctl import threadpool_limits

import cyops

if not os.environ.get("CYOPS_TEST_WHEELS"):
    pytest.skip("CYOPS_TEST_WHEELS names no folder of published models", allow_module_level=True)

import torch

from perf import accuracy, published

BOUND = 5e-5


def check(title, **pairs):
    """Errors are absolute, but relative to the largest value if that is over 1, as c can be."""
    errors = {}
    for name, pair in pairs.items():
        got, want = leaves(pair)
        assert got.size == want.size
        errors[name] = np.abs(got.ravel() - want.ravel()).max() / max(1, np.abs(want).max())
    print(f"\n{title}:", ", ".join(f"{name} {error:.1e}" for name, error in errors.items()))
    assert all(error <= BOUND for error in errors.values())


def test_silero_vad(example, tmp_path):
    path = tmp_path / "vad.onnx"
    path.write_bytes(published.published(published.SILERO_ONNX))
    weights, audio = published.silero_weights(), np.concatenate(published.recordings(["librivox"]))
    want = published.silero_in_onnx_runtime(audio)
    x, y, h, c, probabilities = (want[name] for name in ("x", "y", "h", "c", "probabilities"))
    assert probabilities.min() < 0.1 < 0.9 < probabilities.max()

    (loaded,) = cyops.load_onnx(path).values()
    layers = {
        "load_onnx": loaded,
        "from_torch": cyops.LSTM.from_torch(weights, prefix="lstm_cell."),
    }
    for way, layer in layers.items():
        got, (got_h, got_c) = layer(x)
        check(f"Silero VAD, {way}, {len(x)} frames", y=(got, y), h=(got_h, h), c=(got_c, c))
    got = example("find_speech").speech_probabilities(weights, audio)
    check("find_speech.py", probabilities=(got, probabilities))


def reference(module, weights, x, lengths, state=None):
    """PyTorch in float64 on a ragged batch."""
    module.double().requires_grad_(False)
    module.load_state_dict({name: torch.as_tensor(value) for name, value in weights.items()})
    rnn, sequences = torch.nn.utils.rnn, torch.tensor(x).double().split(lengths)
    y, final = module(rnn.pack_sequence(sequences, enforce_sorted=False), state)
    return torch.cat(rnn.unpack_sequence(y)), final


def test_resemblyzer():
    weights, recordings = published.resemblyzer_weights(), published.recordings(["librivox"])
    pieces = [piece for audio in recordings for piece in published.mel_pieces(audio)]
    x, lengths = np.concatenate(pieces), [len(piece) for piece in pieces]
    own = {name[5:]: value for name, value in weights.items() if name.startswith("lstm.")}
    y, (h, c) = reference(torch.nn.LSTM(40, 256, 3), own, x, lengths)
    got, (got_h, got_c) = cyops.LSTM.from_torch(weights, prefix="lstm.")(x, lengths)
    check(f"Resemblyzer, {len(x)} frames", y=(got, y), h=(got_h, h), c=(got_c, c))


def test_g2p_en():
    arrays, encoder, decoder = published.g2p_weights()
    module = torch.nn.GRU(arrays["enc_w_ih"].shape[1], arrays["enc_w_hh"].shape[1])
    words = ["cat", "recurrent", "a", "phoneme", "thoroughly", "antidisestablishmentarianism"]
    letters = [published.g2p_letters(word) for word in words]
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


@pytest.mark.parametrize("name", accuracy.MODELS)
@threadpool_limits.wrap(1)  # hundreds of small calls, in three runtimes
def test_quantised_layers_are_within_their_bounds_and_beat_the_peers(name):
    model = accuracy.MODELS[name]()
    model = model._replace(results=lambda *_: None)  # which take time, and have no bound
    int8, int16 = (accuracy.measure(model, accuracy.ours(dtype)) for dtype in ("int8", "int16"))
    peers = filter(None, (accuracy.measure(model, peer) for peer in accuracy.PEERS.values()))
    best = min(peers, key=lambda peer: peer.error)
    assert 0 < int8.error < 0.04
    assert 0 < int16.error < 0.0005
    # With VNNI, ONNX Runtime's sums of all eight bits do not saturate, and it comes close.
    is_close = (name, best.setting) == ("Silero VAD", "per_channel")
    assert int8.error < (1 if is_close else 0.75) * best.error


@pytest.mark.parametrize("name", accuracy.MODELS)
@threadpool_limits.wrap(1)
def test_products_in_16_bits_beat_bfloat16(name):
    errors = accuracy.training_errors(accuracy.MODELS[name]())
    ours, theirs = errors["int16"], errors["PyTorch under autocast"]
    assert ours.pop("y") < min(3e-4, theirs["y"])
    assert all(error < min(0.015, 2 * theirs[key]) for key, error in ours.items())
