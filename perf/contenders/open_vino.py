"""OpenVINO in latency mode, on one request that shares its input and output."""

from collections.abc import Iterator
from dataclasses import replace

import openvino  # type: ignore[import-untyped]

from perf.cases import Case
from perf.contenders import TOLERANCES, Entry, under_autocast
from perf.contenders.onnx_models import Model, models

VERSION = f"OpenVINO {openvino.__version__.partition('-')[0]}"
core = openvino.Core()


def entries(case: Case, threads: int) -> Iterator[Entry]:
    for model in models(case):
        yield entry(model, threads, "f32")
        if under_autocast(case) and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            rounded = entry(model, threads, "bf16")
            yield replace(
                rounded, name=f"{rounded.name} bfloat16", tolerance=TOLERANCES["bfloat16"]
            )


def entry(model: Model, threads: int, precision: str) -> Entry:
    config = {
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    compiled = core.compile_model(core.read_model(model.serialised), "CPU", config)
    request = compiled.create_infer_request()
    for name, array in model.feeds.items():
        request.set_tensor(name, openvino.Tensor(array, shared_memory=True))
    return Entry(
        f"OpenVINO{model.variant}",
        lambda: request.infer(share_outputs=True),
        lambda outputs: {"y": model.read(outputs[0])},
    )
