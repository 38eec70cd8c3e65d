"""The line that a variant adds to a program, and what programs on Lightning share."""

from typing import Any

import cyops
from perf.contenders import TOLERANCES

QUIET_TRAINER = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


def apply(variant: str, model: Any, **options: Any) -> None:
    """A variant is a function's name, then any precision, then "linear" to ask for that."""
    name, *rest = variant.split()
    if name == "enable":
        cyops.enable(*rest)
    elif name in ("convert", "quantize"):
        from cyops.torch import convert, quantize

        if name == "convert":
            convert(model, precision=rest[0] if rest else None, **options)
        else:
            quantize(model, rest[0], linear="linear" in rest, **options)


def tolerance(variant: str) -> float | None:
    """A whole model rounds in many products, as one layer does in training."""
    if "int16" in variant:
        return TOLERANCES["int16 training"]
    return TOLERANCES["int8"] if "int8" in variant else None
