"""ONNX Runtime, with its weights prepacked and every graph optimisation on."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnxruntime  # type: ignore[import-untyped]

from perf.cases import Case, Recurrent
from perf.contenders import TOLERANCES, Entry
from perf.contenders.onnx_models import Model, models

VERSION = f"ONNX Runtime {onnxruntime.__version__}"


def entries(case: Case, threads: int) -> Iterator[Entry]:
    onnxruntime.disable_telemetry_events()
    for model in models(case):
        yield entry(model, threads)
        if isinstance(case, Recurrent) and (case.quantised, case.cell) == ("int8", "LSTM"):
            # Without VNNI its sums saturate on full-range weights, which are no faster.
            serialised = quantised(model.serialised, reduce_range=True)
            narrow = model._replace(variant=model.variant + " int8", serialised=serialised)
            yield replace(entry(narrow, threads), tolerance=TOLERANCES["int8"])


def quantised(model: bytes, **settings: Any) -> bytes:
    """Return the model with its LSTM nodes in int8. ONNX Runtime has no other such cell."""
    from onnxruntime.quantization import quantize_dynamic  # type: ignore[import-untyped]

    logging.disable(logging.WARNING)  # it advises a preprocessing that leaves these nodes alone
    with TemporaryDirectory() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        source.write_bytes(model)
        quantize_dynamic(source, target, op_types_to_quantize=["LSTM"], **settings)
        return target.read_bytes()


def entry(model: Model, threads: int) -> Entry:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.serialised, options, ["CPUExecutionProvider"])
    names, feeds = [output.name for output in session.get_outputs()], model.feeds
    return Entry(
        f"ONNX Runtime{model.variant}",
        lambda: session.run(names, feeds),
        lambda outputs: {"y": model.read(outputs[0])},
    )
