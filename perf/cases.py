"""The benchmark's rows, and the seeded inputs that every contender starts from."""

import os
import zipfile
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

Arrays = dict[str, np.ndarray]
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
WEIGHT_KINDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def noise(seed: int, *shape: int, bound: float = 1.0) -> np.ndarray:
    values = np.random.default_rng(seed).random(shape, dtype=np.float32)
    values -= 0.5
    values *= 2 * bound
    return values


@dataclass(frozen=True)
class Case:
    name: str
    _: KW_ONLY
    group: str = ""
    gradient: bool = False
    neighbour: bool = False  # an odd size, summarised apart from the main rows
    dtype: str = "float32"

    def noise(self, seed: int, *shape: int, bound: float = 1.0) -> np.ndarray:
        return noise(seed, *shape, bound=bound).astype(self.dtype, copy=False)

    @property
    def tolerance(self) -> float:
        """The most that max|got - want| / max|want| may be."""
        return 1e-4

    def flops(self) -> int:
        """Count the multiplications and additions that the result needs; 0 if they do not rule."""
        return 0


@dataclass(frozen=True)
class Recurrent(Case):
    """Weights have PyTorch's names and gate order; x, y and their gradients are ragged."""

    cell: str
    inputs: int
    hidden: int
    layers: int
    directions: int
    lengths: tuple[int, ...]
    call: Literal["layer", "step", "operator"] = "layer"
    quantised: str = ""  # "int8" or "int16"; peers then race in float32, and in int8 against int8
    # Ours may round to 16 bits. With "autocast", the peers may multiply in bfloat16 too.
    precision: Literal["", "int16", "autocast"] = ""

    @property
    def ragged(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def reset_before(self) -> bool:
        """fusion_gru resets the state before its product, which torch.nn.GRU cannot do."""
        return self.cell == "GRU" and self.call == "operator"

    @property
    def backward_only(self) -> bool:
        """rnn_grad is given the forward pass's states, so that pass is timed for nobody."""
        return self.gradient and self.cell == "RNN" and self.call == "operator"

    @property
    def spoiled_by_padding(self) -> bool:
        """Unmasked, the reverse direction starts in the padding of all but the longest sequence."""
        return self.ragged and self.directions == 2

    def rows_despite_padding(self) -> slice:
        """Return the rows that are right without a mask."""
        longest = int(np.argmax(self.lengths))
        start = sum(self.lengths[:longest])
        return slice(start, start + max(self.lengths)) if self.spoiled_by_padding else slice(None)

    def suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: self.directions]

    def layer_inputs(self, layer: int) -> int:
        return self.directions * self.hidden if layer else self.inputs

    def weights(self) -> Arrays:
        rows = GATES[self.cell] * self.hidden
        weights: Arrays = {}
        for layer in range(self.layers):
            shapes = [(rows, self.layer_inputs(layer)), (rows, self.hidden), (rows,), (rows,)]
            for suffix in self.suffixes(layer):
                for kind, shape in zip(WEIGHT_KINDS, shapes, strict=True):
                    seed = 10 + len(weights)
                    weights[kind + suffix] = self.noise(seed, *shape, bound=self.hidden**-0.5)
        return weights

    def x(self) -> np.ndarray:
        return self.noise(0, sum(self.lengths), self.inputs)

    def grad_y(self) -> np.ndarray:
        return self.noise(1, sum(self.lengths), self.directions * self.hidden)

    def state(self) -> np.ndarray:
        """Return an LSTM's h and c, (2, 1, batch, hidden), for a step. Other calls start at 0."""
        return self.noise(2, 2, 1, len(self.lengths), self.hidden)

    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each ragged row's step and sequence: its index in a time-major padded array."""
        steps = np.concatenate([np.arange(length) for length in self.lengths])
        return steps, np.repeat(np.arange(len(self.lengths)), self.lengths)

    def pad(self, rows: np.ndarray) -> np.ndarray:
        padded = np.zeros((max(self.lengths), len(self.lengths), rows.shape[1]), rows.dtype)
        padded[self.positions()] = rows
        return padded

    def flops(self) -> int:
        if self.quantised or self.precision:
            return 0
        rows = sum(self.lengths)
        rows_with_state = rows if self.call == "step" else rows - len(self.lengths)
        per_gate_unit = sum(
            rows * self.layer_inputs(layer) + rows_with_state * self.hidden
            for layer in range(self.layers)
        )
        passes = 2 if self.backward_only else 3 if self.gradient else 1
        return 2 * passes * self.directions * GATES[self.cell] * self.hidden * per_gate_unit


@dataclass(frozen=True)
class RowConv(Case):
    rows: int
    width: int
    context: int

    def x(self) -> np.ndarray:
        return self.noise(0, self.rows, self.width)

    def grad_y(self) -> np.ndarray:
        return self.noise(1, self.rows, self.width)

    def weight(self) -> np.ndarray:
        return self.noise(2, self.context, self.width)

    def image(self) -> np.ndarray:
        """Return x and its look-ahead padding as a channels-last image, (1, 1, rows, width)."""
        return np.pad(self.x(), ((0, self.context - 1), (0, 0)))[None, None]

    def kernel(self) -> np.ndarray:
        """Return the weight of the depthwise convolution, (width, 1, 1, context)."""
        return self.weight().T[:, None, None].copy()

    def flops(self) -> int:
        taps = sum(max(self.rows - k, 0) for k in range(self.context))
        return (4 if self.gradient else 2) * taps * self.width


@dataclass(frozen=True)
class LogSoftmax(Case):
    shape: tuple[int, ...]
    axis: int = -1

    def x(self) -> np.ndarray:
        return self.noise(0, *self.shape, bound=4)

    def grad_y(self) -> np.ndarray:
        return self.noise(1, *self.shape)


@dataclass(frozen=True)
class Reshape(Case):
    """A copy of x in another shape; the gradient is that too."""

    shape: tuple[int, ...]
    target: tuple[int, ...]

    def x(self) -> np.ndarray:
        return self.noise(0, *self.shape)


@dataclass(frozen=True)
class CTC(Case):
    steps: int
    batch: int
    classes: int
    label_length: int

    @property
    def tolerance(self) -> float:
        return 2e-3  # float32 sums of log-probabilities reach several hundred

    def logits(self) -> np.ndarray:
        return self.noise(0, self.batch, self.steps, self.classes, bound=2)

    def labels(self) -> np.ndarray:
        return np.random.default_rng(1).integers(1, self.classes, (self.batch, self.label_length))


@dataclass(frozen=True)
class CRF(Case):
    """Batch first, with no padding. Without `gradient` it decodes, and "y" is the paths' scores."""

    batch: int
    steps: int
    tags: int

    @property
    def tolerance(self) -> float:
        return 2e-3  # float32 sums of scores reach a thousand

    def emissions(self) -> np.ndarray:
        return self.noise(0, self.batch, self.steps, self.tags, bound=3)

    def scores(self) -> Arrays:
        """The CRF's scores, under the names of pytorch-crf's parameters."""
        start, end = self.noise(1, 2, self.tags)
        transitions = self.noise(2, self.tags, self.tags)
        return {"start_transitions": start, "end_transitions": end, "transitions": transitions}

    def truth(self) -> np.ndarray:
        return np.random.default_rng(3).integers(self.tags, size=(self.batch, self.steps))

    def path_scores(self, paths: np.ndarray) -> np.ndarray:
        start, end, transitions = self.scores().values()
        emitted = np.take_along_axis(self.emissions(), paths[..., None], 2).sum((1, 2))
        moves = transitions[paths[:, :-1], paths[:, 1:]].sum(1)
        return start[paths[:, 0]] + emitted + moves + end[paths[:, -1]]


@dataclass(frozen=True)
class Scan(Case):
    """Batch first, with no padding."""

    batch: int
    steps: int
    channels: int

    def rows(self, seed: int) -> np.ndarray:
        return self.noise(seed, self.batch, self.steps, self.channels)

    def grad_y(self) -> np.ndarray:
        return self.rows(0)


@dataclass(frozen=True)
class LinearScan(Scan):
    def inputs(self) -> Arrays:
        return {"a": self.rows(1), "b": self.rows(2)}


@dataclass(frozen=True)
class SelectiveScan(Scan):
    """Mamba's scan, with softplus. The time of its gradient includes the forward pass."""

    orders: int = 16

    def inputs(self) -> Arrays:
        A = -np.tile(np.arange(1, self.orders + 1, dtype=self.dtype), (self.channels, 1))
        B, C = self.noise(1, 2, self.batch, self.steps, self.orders)
        u, delta, D, z = (
            self.rows(2),
            2 * self.rows(3) - 4,
            self.noise(4, self.channels),
            self.rows(5),
        )
        return {"u": u, "delta": delta, "A": A, "B": B, "C": C, "D": D, "z": z}


@dataclass(frozen=True)
class Linear(Case):
    rows: int
    inputs: int
    outputs: int

    def x(self) -> np.ndarray:
        return self.noise(0, self.rows, self.inputs)

    def weights(self) -> Arrays:
        weight = self.noise(1, self.outputs, self.inputs, bound=self.inputs**-0.5)
        return {"weight": weight, "bias": self.noise(2, self.outputs)}

    def flops(self) -> int:
        return 2 * self.rows * self.inputs * self.outputs


@dataclass(frozen=True)
class Conv1d(Case):
    """Each end of a sequence gets half a kernel of zeros. x and y are ragged."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    lengths: tuple[int, ...]

    def x(self) -> np.ndarray:
        return self.noise(0, sum(self.lengths), self.inputs)

    def weights(self) -> Arrays:
        bound = (self.inputs * self.taps) ** -0.5
        weight = self.noise(1, self.outputs, self.inputs, self.taps, bound=bound)
        return {"weight": weight, "bias": self.noise(2, self.outputs)}

    def padded(self) -> np.ndarray:
        """Return x as (batch, steps, channels), with zeros after the shorter sequences."""
        padded = np.zeros((len(self.lengths), max(self.lengths), self.inputs), self.dtype)
        padded[np.arange(max(self.lengths)) < np.array(self.lengths)[:, None]] = self.x()
        return padded

    def output_lengths(self) -> np.ndarray:
        return (np.array(self.lengths) + self.taps // 2 * 2 - self.taps) // self.stride + 1

    def unpad(self, y: np.ndarray) -> np.ndarray:
        """Return the real rows of (batch, steps, channels)."""
        return y[np.arange(y.shape[1]) < self.output_lengths()[:, None]]

    def flops(self) -> int:
        return 2 * int(self.output_lengths().sum()) * self.inputs * self.taps * self.outputs


@dataclass(frozen=True)
class Silero(Case):
    """All of Silero VAD, on the next frame of each stream. The result is its probability."""

    streams: int
    wheel: Path

    def published(self, name: str) -> bytes:
        with zipfile.ZipFile(self.wheel) as wheel:
            return wheel.read(f"silero_vad/data/{name}")

    def weights(self) -> Arrays:
        from safetensors.numpy import load

        return load(self.published("silero_vad_16k.safetensors"))

    def frames(self) -> np.ndarray:
        return self.noise(0, self.streams, 576)

    def state(self) -> np.ndarray:
        """Return h and c, (2, streams, 128)."""
        return self.noise(1, 2, self.streams, 128)


def silero_cases() -> list[Case]:
    """Return none unless the folder that CYOPS_TEST_WHEELS names has the model's wheel."""
    folder = os.environ.get("CYOPS_TEST_WHEELS")
    wheels = sorted(Path(folder).resolve().glob("silero_vad-*.whl")) if folder else []
    return [Silero(f"streams{n}", n, wheel) for wheel in wheels[-1:] for n in (1, 16, 200)]


def reorder_gates(array: np.ndarray, order: list[int]) -> np.ndarray:
    """Put the gates' blocks, which lie along the first axis, in another order."""
    return array.reshape(len(order), -1)[order].reshape(array.shape)


def between(batch: int, shortest: int, longest: int) -> tuple[int, ...]:
    """Return evenly spread lengths in a shuffled order."""
    lengths = np.linspace(shortest, longest, batch).round().astype(int)
    return tuple(np.random.default_rng(0).permutation(lengths).tolist())


def label(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


LAYERS = [
    Recurrent("tiny", "LSTM", 8, 16, 1, 1, between(4, 2, 5)),
    Recurrent("frame", "LSTM", 128, 128, 1, 1, (1,)),
    Recurrent("utterance", "LSTM", 128, 128, 1, 1, (200,)),
    Recurrent("utterance256", "LSTM", 256, 256, 1, 1, (200,)),
    Recurrent("speaker", "LSTM", 40, 256, 3, 1, (160,) * 8),
    Recurrent("tagger", "LSTM", 128, 128, 1, 2, between(64, 5, 60)),
    Recurrent("ocr", "LSTM", 512, 256, 1, 2, between(16, 20, 80)),
    Recurrent("large", "LSTM", 512, 512, 1, 1, (50,) * 64),
    Recurrent("gru", "GRU", 128, 256, 2, 2, between(32, 10, 100)),
    Recurrent("elman", "RNN", 256, 256, 2, 2, (100,) * 32),
    Recurrent("lstm200b1", "LSTM", 80, 200, 1, 1, (150,), neighbour=True),
    Recurrent("lstm100b3", "LSTM", 100, 100, 2, 1, (120,) * 3, neighbour=True),
    Recurrent("lstm333b37", "LSTM", 123, 333, 1, 1, (41,) * 37, neighbour=True),
    Recurrent("lstm100b37", "LSTM", 77, 100, 1, 2, between(37, 7, 53), neighbour=True),
    Recurrent("gru333b3", "GRU", 90, 333, 1, 1, between(3, 50, 90), neighbour=True),
    Recurrent("rnn200b37", "RNN", 150, 200, 2, 2, (70,) * 37, neighbour=True),
]
SERIES = [  # forecasting and sensor models: few inputs, few units and no padding
    Recurrent("lstm1to32", "LSTM", 1, 32, 1, 1, (96,) * 64),
    Recurrent("lstm8to64", "LSTM", 8, 64, 1, 1, (48,) * 32),
    Recurrent("lstm10to30x2", "LSTM", 10, 30, 2, 1, (80,) * 64),
    Recurrent("gru4to32", "GRU", 4, 32, 1, 1, (24,) * 128),
    Recurrent("lstm3to50", "LSTM", 3, 50, 1, 1, (61,) * 37, neighbour=True),
    Recurrent("lstm13to21x2", "LSTM", 13, 21, 2, 1, (45,) * 100, neighbour=True),
    Recurrent("gru7to45", "GRU", 7, 45, 1, 1, (33,) * 75, neighbour=True),
]
SHORT_CALLS = ("tiny", "frame")  # whose time is not in their arithmetic
LAYER = {case.name: case for case in LAYERS}
TRAINING = [replace(case, gradient=True) for case in LAYERS if len(case.lengths) > 1]
ROUNDED = [case for case in TRAINING if case.hidden >= 100]
OPERATORS: list[Case] = [
    replace(LAYER["tagger"], name="fusion_lstm", directions=1, call="operator"),
    replace(LAYER["tagger"], name="fusion_gru", cell="GRU", directions=1, call="operator"),
    replace(LAYER["elman"], name="rnn", call="operator"),
    Reshape("reshape", (64, 50, 128), (3200, 128)),
]
ROW_CONV = [
    RowConv(label(sizes), *sizes, neighbour=odd)
    for odd, shapes in [
        (False, [(17, 16, 3), (129, 512, 19), (2020, 16, 19), (2020, 512, 3), (2020, 512, 19)]),
        (False, [(2020, 2560, 65)]),
        (True, [(333, 100, 7), (1001, 333, 37)]),
    ]
    for sizes in shapes
]
LINEAR: list[Case] = [
    *(
        Linear(label((rows, *sizes)), rows, *sizes)
        for sizes in [(256, 29), (512, 512), (1024, 8210)]
        for rows in (1, 16, 256, 4096)
    ),
    *(Linear(label(s), *s, neighbour=True) for s in [(3, 333, 777), (1001, 200, 100)]),
]
CONV1D: list[Case] = [
    Conv1d("80to256k11s2", 80, 256, 11, 2, between(16, 50, 400)),
    Conv1d("256to256k3", 256, 256, 3, 1, between(16, 50, 400)),
    Conv1d("77to100k5s3", 77, 100, 5, 3, between(7, 33, 333), neighbour=True),
    Conv1d("256to256k3_equal", 256, 256, 3, 1, (225,) * 16, neighbour=True),
]
TORCH_FRAMES = [
    Recurrent(f"{cell.lower()}{units}b{batch}", cell, units, units, 1, 1, (1,) * batch, "step")
    for cell in GATES
    for units, batch in [(64, 1), (200, 3), (300, 1), (500, 1), (512, 1), (512, 4), (512, 8)]
]
CRFS = [
    *(CRF(label(s), *s) for s in [(32, 40, 9), (32, 40, 57), (8, 400, 17), (64, 30, 200)]),
    *(CRF(label(s), *s, neighbour=True) for s in [(29, 37, 5), (7, 333, 19), (37, 23, 131)]),
]
SCAN_SIZES = {  # and whether they are odd
    **dict.fromkeys([(1, 256, 1536), (8, 200, 128), (32, 96, 256)], False),
    **dict.fromkeys([(1, 333, 1000), (7, 190, 100), (29, 77, 222)], True),
}


def scans(kind: type[Scan], gradient: bool) -> list[Case]:
    return [kind(label(s), *s, gradient=gradient, neighbour=odd) for s, odd in SCAN_SIZES.items()]


GROUPS: dict[str, list[Case]] = {
    "operators": [
        *OPERATORS,
        *(replace(case, name=f"{case.name}_grad", gradient=True) for case in OPERATORS),
        LogSoftmax("log_softmax_grad", (1024, 1024), gradient=True),
    ],
    "inference": [*LAYERS],
    **{
        dtype: [replace(case, quantised=dtype) for case in LAYERS if case.name not in SHORT_CALLS]
        for dtype in ("int8", "int16")
    },
    "step": [replace(LAYER["frame"], call="step")],
    "training": [*TRAINING],
    "training_int16": [replace(case, precision="int16") for case in ROUNDED],
    "autocast_training": [replace(case, precision="autocast") for case in ROUNDED],
    "autocast_inference": [replace(case, precision="autocast", gradient=False) for case in ROUNDED],
    "series": [*SERIES],
    "series_training": [replace(case, gradient=True) for case in SERIES],
    "row_conv": [*ROW_CONV],
    "row_conv_grad": [replace(case, gradient=True) for case in ROW_CONV],
    "log_softmax": [
        *(LogSoftmax(label(s), s) for s in [(2, 3, 4, 5), (8000, 29), (1024, 1024), (128, 32000)]),
        LogSoftmax("32x1000x64_axis1", (32, 1000, 64), 1),
        LogSoftmax("777x333", (777, 333), neighbour=True),
        LogSoftmax("37x200x100_axis1", (37, 200, 100), 1, neighbour=True),
    ],
    "ctc": [CTC(label(s), *s, gradient=True) for s in [(200, 32, 29, 40), (80, 16, 5000, 12)]],
    "selective_scan": scans(SelectiveScan, False),
    "selective_scan_grad": scans(SelectiveScan, True),
    "linear_scan": scans(LinearScan, False),
    "linear_scan_grad": scans(LinearScan, True),
    "linear": LINEAR,
    "conv1d": CONV1D,
    "silero": silero_cases(),
    "torch_frame": [*TORCH_FRAMES],
    "torch_crf": [replace(case, gradient=True) for case in CRFS],
    "torch_crf_decode": [*CRFS],
}
GROUPS["torch_ctc"] = GROUPS["ctc"]
CASES = [replace(case, group=group) for group, cases in GROUPS.items() for case in cases]
