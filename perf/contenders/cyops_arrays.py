"""cyops through its public NumPy interface. Lengths are plain lists, as each batch has new ones."""

from collections.abc import Iterator
from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np

import cyops
from cyops._kernels import ISA
from perf.cases import (
    CTC,
    WEIGHT_KINDS,
    Arrays,
    Case,
    Conv1d,
    Linear,
    LinearScan,
    LogSoftmax,
    Recurrent,
    Reshape,
    RowConv,
    SelectiveScan,
    Silero,
    reorder_gates,
)
from perf.contenders import TOLERANCES, Entry

VERSION = f"cyops {cyops.__version__} ({ISA})"


def entries(case: Case, threads: int) -> Iterator[Entry]:
    cyops.set_num_threads(threads)
    if isinstance(case, Recurrent) and case.quantised:
        yield quantised("cyops", case, case.quantised)
        yield quantised("default input_dtype", case, None)
    elif isinstance(case, Recurrent) and case.precision:
        yield replace(entry(case), tolerance=TOLERANCES["int16 training"])
        yield replace(entry(replace(case, precision="")), name="in float32")
    else:
        yield entry(case)


def make_layer(case: Recurrent) -> Any:
    layer = getattr(cyops, case.cell)(
        case.inputs, case.hidden, case.layers, bidirectional=case.directions == 2, dtype=case.dtype
    )
    layer.load_state_dict(case.weights())
    return layer


def quantised(name: str, case: Recurrent, input_dtype: str | None) -> Entry:
    x, lod = case.x(), list(case.lengths)
    layer = make_layer(case).quantize(case.quantised, input_dtype=input_dtype)
    tolerance = TOLERANCES[case.quantised]
    return Entry(name, lambda: layer(x, lod), lambda result: {"y": result[0]}, tolerance=tolerance)


@singledispatch
def entry(case: Case) -> Entry:
    raise NotImplementedError(case)


@entry.register
def recurrent(case: Recurrent) -> Entry:
    if case.call == "operator":
        return rnn(case) if case.cell == "RNN" else fusion(case)
    x, lod, weights = case.x(), list(case.lengths), case.weights()
    layer = make_layer(case)
    if case.call == "step":
        state = tuple(case.state())
        return Entry("cyops", lambda: layer.step(x, state), lambda y: {"y": y})
    if not case.gradient:
        return Entry("cyops", lambda: layer(x, lod), lambda result: {"y": result[0]})
    grad_y = case.grad_y()

    def train() -> Arrays:
        layer.load_state_dict(weights)
        y, _, backward = layer.vjp(x, lod, precision=case.precision or None)
        grads = backward(grad_y)
        return {"y": y, "x": grads.x, **grads.weights}

    return Entry("cyops", train, dict)


def to_paddle(case: Recurrent, weights: Arrays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    order = [2, 0, 1, 3] if case.cell == "LSTM" else [1, 0, 2]
    w_ih, w_hh, b_ih, b_hh = (reorder_gates(weights[f"{kind}_l0"], order) for kind in WEIGHT_KINDS)
    weight_h = w_hh.T.copy()
    if case.cell == "GRU":
        blocks = np.hsplit(weight_h, [2 * case.hidden])
        weight_h = np.concatenate(blocks, axis=None).reshape(weight_h.shape)
    return w_ih.T.copy(), weight_h, (b_ih + b_hh)[None]


def from_paddle(case: Recurrent, grads: Any) -> Arrays:
    order = [1, 2, 0, 3] if case.cell == "LSTM" else [1, 0, 2]
    weight_h = grads.weight_h
    if case.cell == "GRU":
        blocks = np.split(weight_h.ravel(), [2 * case.hidden**2])
        weight_h = np.hstack([block.reshape(case.hidden, -1) for block in blocks])
    arrays = zip(WEIGHT_KINDS, [grads.weight_x.T, weight_h.T, grads.bias[0]], strict=False)
    return {"x": grads.x, **{f"{kind}_l0": reorder_gates(array, order) for kind, array in arrays}}


def fusion(case: Recurrent) -> Entry:
    operator = getattr(cyops, f"fusion_{case.cell.lower()}{'_grad' * case.gradient}")
    arguments = (case.x(), list(case.lengths), *to_paddle(case, case.weights()))
    options = {"origin_mode": True} if case.cell == "GRU" else {}
    if case.gradient:
        grad_y = case.grad_y()
        return Entry(
            "cyops",
            lambda: operator(grad_y, *arguments, **options),
            lambda grads: from_paddle(case, grads),
        )
    return Entry(
        "cyops",
        lambda: operator(*arguments, **options),
        lambda result: {"y": result[0] if case.cell == "LSTM" else result},
    )


def rnn(case: Recurrent) -> Entry:
    x, weights, rows = case.pad(case.x()), case.weights(), case.positions()
    flat = np.concatenate(list(weights.values()), axis=None).reshape(case.hidden, -1)
    hx = np.zeros((case.layers * case.directions, len(case.lengths), case.hidden), case.dtype)
    options: dict[str, Any] = {
        "hidden_size": case.hidden,
        "num_layers": case.layers,
        "bidirectional": case.directions == 2,
    }

    def forward() -> Any:
        return cyops.rnn(x, hx, flat, **options)

    if not case.gradient:
        return Entry("cyops", forward, lambda result: {"y": result[0][rows]})
    arguments = (case.pad(case.grad_y()), np.zeros_like(hx), x, hx, flat, forward()[2])

    def read(grads: Any) -> Arrays:
        ends = np.cumsum([weight.size for weight in weights.values()])
        blocks = zip(weights, np.split(grads.flatten_weights.ravel(), ends[:-1]), strict=True)
        return {"x": grads.x[rows]} | {k: block.reshape(weights[k].shape) for k, block in blocks}

    return Entry("cyops", lambda: cyops.rnn_grad(*arguments, **options), read)


@entry.register
def row_conv(case: RowConv) -> Entry:
    x, lod, weight = case.x(), [case.rows], case.weight()
    if not case.gradient:
        return Entry("cyops", lambda: cyops.row_conv(x, lod, weight), lambda y: {"y": y})
    dy = case.grad_y()
    return Entry("cyops", lambda: cyops.row_conv_grad(dy, x, lod, weight), lambda g: g._asdict())


@entry.register
def log_softmax(case: LogSoftmax) -> Entry:
    x, axis = case.x(), case.axis
    if not case.gradient:
        return Entry("cyops", lambda: cyops.log_softmax(x, axis), lambda y: {"y": y})
    y, grad_y = cyops.log_softmax(x, axis), case.grad_y()
    return Entry("cyops", lambda: cyops.log_softmax_grad(grad_y, y, axis), lambda g: {"x": g})


@entry.register
def reshape(case: Reshape) -> Entry:
    x, operator = case.x(), cyops.reshape_grad if case.gradient else cyops.reshape
    return Entry("cyops", lambda: operator(x, case.target), lambda y: {"y": y})


@entry.register
def ctc(case: CTC) -> Entry:
    logits, lod = np.concatenate(case.logits()), [case.steps] * case.batch
    labels, label_lod = case.labels().ravel(), [case.label_length] * case.batch
    return Entry(
        "cyops",
        lambda: cyops.ctc_loss_and_grad(logits, lod, labels, label_lod),
        lambda result: {"y": result[0], "logits": result[1].reshape(case.batch, case.steps, -1)},
    )


@entry.register
def linear_scan(case: LinearScan) -> Entry:
    inputs: dict[str, Any] = {**case.inputs(), "batch_first": True}
    if not case.gradient:
        return Entry("cyops", lambda: cyops.linear_scan(**inputs), lambda result: {"y": result[0]})
    dy = case.grad_y()
    return Entry(
        "cyops", lambda: cyops.linear_scan_grad(dy, **inputs), lambda g: {"a": g.a, "b": g.b}
    )


@entry.register
def selective_scan(case: SelectiveScan) -> Entry:
    inputs, grad_y = case.inputs(), case.grad_y()
    keywords: dict[str, Any] = {**inputs, "lod": None, "delta_softplus": True, "batch_first": True}

    def run() -> Arrays:
        y, _ = cyops.selective_scan(**keywords)
        if not case.gradient:
            return {"y": y}
        gradients = cyops.selective_scan_grad(grad_y, **keywords)
        return {"y": y} | {name: getattr(gradients, name) for name in inputs}

    return Entry("cyops", run, dict)


@entry.register
def linear(case: Linear) -> Entry:
    x, layer = case.x(), cyops.Linear.from_torch(case.weights())
    return Entry("cyops", lambda: layer(x), lambda y: {"y": y})


@entry.register
def conv1d(case: Conv1d) -> Entry:
    x, lod = case.x(), list(case.lengths)
    layer = cyops.Conv1d.from_torch(case.weights(), stride=case.stride, padding=case.taps // 2)
    return Entry("cyops", lambda: layer(x, lod), lambda result: {"y": result[0]})


@entry.register
def silero(case: Silero) -> Entry:
    from examples import find_speech  # which needs matplotlib and safetensors

    model = find_speech.Silero(case.weights())
    frames, state = case.frames(), tuple(case.state()[:, None])
    return Entry("cyops", lambda: model.step(frames, state), lambda y: {"y": y})
