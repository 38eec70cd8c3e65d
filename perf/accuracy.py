"""What quantising and 16-bit training cost three published models: `python -m perf.accuracy`.

perf/published.py says what to download. The error is |y - y32| / |y32| over all the outputs of the
recurrent layer, where y32 is cyops's in float32. A peer gets its best case: each sequence alone, so
that no other widens its scales, and whichever of its settings has the least error on that model.
"""

import io
import os
import sys
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime  # type: ignore[import-untyped]
import torch

import cyops
from perf import published
from perf.cases import WEIGHT_KINDS, Arrays, noise, reorder_gates
from perf.contenders import onnx_runtime, pytorch
from perf.contenders.onnx_models import GATE_ORDER, Graph
from perf.report import markdown

Layer = cyops.LSTM | cyops.GRU
Runner = Callable[[np.ndarray, Any], tuple[np.ndarray, Any]]  # one sequence: x, state -> y, state


class Built(NamedTuple):
    setting: str
    run: Runner
    size: int  # bytes in a file


class Model(NamedTuple):
    layers: list[Layer]  # the error is that of the first
    sequences: list[np.ndarray]
    results: Callable[..., Any]  # from each sequence's (y, state), and a runner of each other layer
    compare: Callable[[Any, Any], dict[str, str]]  # some results with those of float32


class Measured(NamedTuple):
    setting: str
    error: float
    size: int
    results: Any


def silero() -> Model:
    weights = published.silero_weights()
    x = published.silero_in_onnx_runtime(np.concatenate(published.recordings()))["x"][:, 0]

    def probabilities(outputs: list) -> np.ndarray:
        logits = np.maximum(outputs[0][0], 0) @ weights["final_conv.weight"].ravel()
        return 1 / (1 + np.exp(-logits - weights["final_conv.bias"]))

    def compare(got: np.ndarray, want: np.ndarray) -> dict[str, str]:
        return {
            "decisions changed": f"{np.sum((got > 0.5) != (want > 0.5))} of {len(want)}",
            "largest change of a probability": f"{np.abs(got - want).max():.2g}",
        }

    layer = cyops.LSTM.from_torch(weights, prefix="lstm_cell.")
    return Model([layer], [x], probabilities, compare)


def resemblyzer() -> Model:
    weights = published.resemblyzer_weights()
    pieces = [published.mel_pieces(audio) for audio in published.recordings()]

    def unit(rows: np.ndarray) -> np.ndarray:
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    def embeddings(outputs: list) -> np.ndarray:
        """An embedding for each recording, which is the mean of its pieces' embeddings."""
        last = np.array([y[-1] for y, _ in outputs], np.float64)
        parts = unit(np.maximum(last @ weights["linear.weight"].T + weights["linear.bias"], 0))
        return unit(np.add.reduceat(parts, cyops.LoD([*map(len, pieces)]).offsets[:-1]))

    def compare(got: np.ndarray, want: np.ndarray) -> dict[str, str]:
        return {
            "least cosine with float32": f"{np.sum(got * want, axis=1).min():.5f}",
            "largest change of a pair's cosine": f"{np.abs(got @ got.T - want @ want.T).max():.2g}",
        }

    layer = cyops.LSTM.from_torch(weights, prefix="lstm.")
    return Model([layer], [piece for some in pieces for piece in some], embeddings, compare)


def g2p_en() -> Model:
    arrays, *weights = published.g2p_weights()

    def pronounce(state: Any, decoder: Runner) -> list[int]:
        phones = [published.START_PHONE]
        while phones[-1] != published.END_PHONE and len(phones) <= 20:
            y, state = decoder(arrays["dec_emb"][phones[-1:]], state)
            phones.append(int(np.argmax(arrays["fc_w"] @ y[0] + arrays["fc_b"])))
        return phones

    def compare(got: list, want: list) -> dict[str, str]:
        changed = sum(a != b for a, b in zip(got, want, strict=True))
        return {"words with a changed phone": f"{changed} of {len(want)}"}

    return Model(
        [cyops.GRU.from_torch(part) for part in weights],
        [arrays["enc_emb"][published.g2p_letters(word)] for word in published.g2p_words()],
        lambda outputs, decoder: [pronounce(state, decoder) for _, state in outputs],
        compare,
    )


MODELS = {"Silero VAD": silero, "Resemblyzer": resemblyzer, "g2p-en": g2p_en}

Contender = Callable[[Layer], Iterator[Built]]  # a layer in each of its settings


def ours(dtype: str | None, input_dtype: str | None = None) -> Contender:
    def build(layer: Layer) -> Iterator[Built]:
        small = layer.quantize(dtype, input_dtype=input_dtype) if dtype else layer
        with TemporaryDirectory() as folder:
            small.save(path := Path(folder, "layer.npz"))
            yield Built("", lambda x, state: small(x, state=state), path.stat().st_size)

    return build


def pytorch_int8(layer: Layer) -> Iterator[Built]:
    sizes = (layer.config[name] for name in ("input_size", "hidden_size", "num_layers"))
    module = getattr(torch.nn, type(layer).__name__)(*sizes)
    module.load_state_dict({name: torch.from_numpy(w) for name, w in layer.state_dict().items()})
    for setting, qconfig in (
        ("per tensor", torch.ao.quantization.default_dynamic_qconfig),
        ("per channel", torch.ao.quantization.per_channel_dynamic_qconfig),
    ):
        small = pytorch.quantised(module, {type(module): qconfig})

        def run(x: np.ndarray, state: Any, small: Any = small) -> tuple[np.ndarray, Any]:
            y, state = small(torch.from_numpy(x[:, None]), state)
            return y[:, 0].numpy(), state

        torch.save(small.state_dict(), file := io.BytesIO())
        yield Built(setting, run, file.tell())


def onnx_lstm(layer: Layer, level: int) -> bytes:
    """One level of a stack, for a sequence of any length."""
    weights, units = layer.state_dict(), layer.config["hidden_size"]
    w, r, *biases = (
        reorder_gates(weights[f"{kind}_l{level}"], GATE_ORDER["LSTM"])[None]
        for kind in WEIGHT_KINDS
    )
    graph = Graph(np.zeros((1, 1, w.shape[2]), np.float32))
    state = [graph.feed(name, np.zeros((1, 1, units), np.float32)) for name in "hc"]
    constants = map(graph.constant, [w, r, np.hstack(biases)])
    graph.then("LSTM", *constants, "", *state, hidden_size=units, outputs=3)
    model = onnx.load_from_string(graph.model().serialised)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "steps"
    return model.SerializeToString()


def onnx_runtime_int8(layer: Layer) -> Iterator[Built]:
    if not isinstance(layer, cyops.LSTM):
        return
    levels = [onnx_lstm(layer, level) for level in range(layer.config["num_layers"])]
    zeros = np.zeros((1, 1, layer.config["hidden_size"]), np.float32)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for flags in product((False, True), repeat=2):  # weight_type has no effect on an LSTM
        chosen = dict(zip(("per_channel", "reduce_range"), flags, strict=True))
        files = [onnx_runtime.quantised(level, **chosen) for level in levels]
        sessions = [onnxruntime.InferenceSession(file, options) for file in files]

        def run(x: np.ndarray, state: Any, sessions: Any = sessions) -> tuple[np.ndarray, Any]:
            x, final = x[:, None], []
            for session, (h, c) in zip(
                sessions, state or [(zeros,) * 2] * len(levels), strict=True
            ):
                y, *pair = session.run(None, {"x": x, "h": h, "c": c})
                x, final = y[:, 0], [*final, pair]
            return x[:, 0], final

        setting = ", ".join(filter(chosen.get, chosen)) or "default"
        yield Built(setting, run, sum(map(len, files)))


def frame_by_frame(contender: Contender) -> Contender:
    """A call for each frame, which gives a peer's inputs a scale for each, as ours always have."""

    def build(layer: Layer) -> Iterator[Built]:
        for built in contender(layer):

            def run(x: np.ndarray, state: Any, whole: Runner = built.run) -> tuple[np.ndarray, Any]:
                frames = []
                for frame in x:
                    y, state = whole(frame[None], state)
                    frames.append(y)
                return np.concatenate(frames), state

            yield built._replace(run=run)

    return build


PEERS = {"PyTorch int8": pytorch_int8, "ONNX Runtime int8": onnx_runtime_int8}
CONTENDERS = {
    "float32": ours(None),
    "int16": ours("int16"),
    "int16 throughout": ours("int16", "int16"),
    "int8": ours("int8"),
    "int8 throughout": ours("int8", "int8"),
    **PEERS,
    **{f"{name}, a call for each frame": frame_by_frame(peer) for name, peer in PEERS.items()},
}


def measure(model: Model, contender: Contender) -> Measured | None:
    """Measures a contender in its most exact setting, or gives None if it cannot run the model."""
    want = np.concatenate([model.layers[0](x)[0] for x in model.sequences], dtype=np.float64)
    trials = []
    for parts in zip(*map(contender, model.layers), strict=True):
        outputs = [parts[0].run(x, None) for x in model.sequences]
        error = np.linalg.norm(np.concatenate([y for y, _ in outputs]) - want)
        trials.append((error / np.linalg.norm(want), outputs, parts))
    if not trials:
        return None
    error, outputs, parts = min(trials, key=lambda trial: trial[0])
    results = model.results(outputs, *(part.run for part in parts[1:]))
    return Measured(parts[0].setting, error, sum(part.size for part in parts), results)


def table(model: Model) -> str:
    found = {name: measure(model, contender) for name, contender in CONTENDERS.items()}
    exact = found.pop("float32")
    assert exact is not None
    return markdown(
        [
            {
                "contender": name,
                "best setting": row.setting,
                "relative error": f"{row.error:.2g}",
                "size": f"{row.size / exact.size:.0%} of {exact.size / 1000:.0f} kB",
                **model.compare(row.results, exact.results),
            }
            for name, row in found.items()
            if row
        ]
    )


def trained(layer: Layer, x: np.ndarray, lod: list[int], grad_y: np.ndarray) -> dict[str, Arrays]:
    """The output and the gradients, by the precision. PyTorch runs each sequence alone."""

    def ours(layer: Layer, precision: str | None) -> Arrays:
        y, _, backward = layer.vjp(x, lod, precision=precision)
        gradients = backward(grad_y)
        return {"y": y, "x": gradients.x, **gradients.weights}

    sizes = (layer.config[name] for name in ("input_size", "hidden_size", "num_layers"))
    module = pytorch.loaded(getattr(torch.nn, type(layer).__name__)(*sizes), layer.state_dict())
    rows = torch.from_numpy(x).requires_grad_()
    onednn = torch.backends.mkldnn.flags(pytorch.ONEDNN_HAS_BFLOAT16, allow_tf32=None)
    with torch.autocast("cpu"), onednn:
        outputs = [module(part[:, None])[0][:, 0].float() for part in rows.split(lod)]
    (y := torch.cat(outputs)).backward(torch.from_numpy(grad_y))
    gradients = {name: w.grad for name, w in [("x", rows), *module.named_parameters()]}
    wide = type(layer)(**layer.config | {"dtype": "float64"})
    wide.load_state_dict(layer.state_dict())
    return {
        "float64": ours(wide, None),
        "float32": ours(layer, None),
        "int16": ours(layer, "int16"),
        "PyTorch under autocast": {
            k: v.detach().numpy() for k, v in (gradients | {"y": y}).items()
        },
    }


def training_errors(model: Model) -> dict[str, dict[str, float]]:
    """Against float64, for a random gradient of the output."""
    x, lod = cyops.pack(model.sequences)
    grad_y = noise(0, len(x), model.layers[0].config["hidden_size"])
    results = trained(model.layers[0], x, lod.lengths.tolist(), grad_y)
    want, errors = results.pop("float64"), {}
    for name, got in results.items():
        of = {k: float(np.linalg.norm(got[k] - want[k]) / np.linalg.norm(want[k])) for k in want}
        errors[name] = {"y": of.pop("y"), "x's gradient": of.pop("x")}
        errors[name]["worst gradient of a weight"] = max(of.values())
    return errors


def training_table(model: Model) -> str:
    return markdown(
        [
            {"precision": name, **{key: f"{error:.1e}" for key, error in errors.items()}}
            for name, errors in training_errors(model).items()
        ]
    )


def main() -> None:
    if not os.environ.get("CYOPS_TEST_WHEELS"):
        sys.exit(f"CYOPS_TEST_WHEELS must name a folder of wheels. {published.__doc__}")
    print(f"cyops {cyops.__version__}, {pytorch.VERSION}, {onnx_runtime.VERSION}")
    for name, make in MODELS.items():
        model = make()
        print(f"\n## {name}\n\n{table(model)}\n\n{training_table(model)}", flush=True)


if __name__ == "__main__":
    main()
