"""ONNX Runtime, with its weights prepacked and every graph optimisation on."""

from collections.abc import Iterator

import onnxruntime  # type: ignore[import-untyped]

from perf.cases import Case
from perf.contenders import Entry
from perf.contenders.onnx_models import Model, models

VERSION = f"ONNX Runtime {onnxruntime.__version__}"


def entries(case: Case, threads: int) -> Iterator[Entry]:
    onnxruntime.disable_telemetry_events()
    for model in models(case):
        yield entry(model, threads)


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
