"""Keras's hooks for `cyops.enable` and `cyops.profile`."""

import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from time import perf_counter
from typing import Any

import keras
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from .._process.report import NOT_ENABLED, open_reports, record
from .._process.switch import replaced, setting
from ._convert import forget_traces, guard_steps, unguard_steps
from ._layer import BACKEND, InnerLoop, bridge, is_converted, label, obstacle

_PARAMETERS = ["self", "sequences", "initial_state", "mask", "training"]


def _for_process(own: Callable[..., Any], has_accelerator: bool) -> Callable[..., Any]:
    @wraps(own)
    def inner_loop(
        self: Any, sequences: Any, initial_state: Any, mask: Any, training: Any = False
    ) -> Any:
        arguments = (sequences, initial_state, mask, training)
        if type(self).inner_loop is not inner_loop:  # it has come here through `super()`
            return own(self, *arguments)
        outcome = "an accelerator" if has_accelerator else obstacle(self) or NOT_ENABLED
        if outcome is NOT_ENABLED and (setting.is_on or is_converted(self)):
            outcome = vars(self).get("inner_loop", InnerLoop(self, None)).serve(*arguments)
            if type(outcome) is not str:
                return outcome
        start, results = perf_counter(), own(self, *arguments)
        if open_reports and not in_symbolic_scope():
            if BACKEND == "torch":
                record(label(self), False, outcome, start)
            else:
                record(label(self), False, f"{outcome}; a compiled graph counts once", None)
        return results

    return inner_loop


@contextmanager
def serving(_: str) -> Iterator[None]:
    kinds = (keras.layers.RNN, keras.layers.LSTM, keras.layers.GRU, keras.layers.SimpleRNN)
    loops = {kind: vars(kind)["inner_loop"] for kind in kinds if "inner_loop" in vars(kind)}
    if not loops or any(
        [*inspect.signature(loop).parameters] != _PARAMETERS for loop in loops.values()
    ):
        raise RuntimeError(f"cyops does not know the recurrent layers of Keras {keras.__version__}")
    has_accelerator = bridge is not None and bridge.has_accelerator()
    with ExitStack() as stack:
        for kind, own in loops.items():
            stack.enter_context(replaced(kind, "inner_loop", _for_process(own, has_accelerator)))
        yield


def _all_layers() -> list[Any]:
    """Every layer in the process, found by the garbage collector, as Keras keeps no list."""
    return [item for item in gc.get_objects() if keras.Layer in type(item).__mro__]


@contextmanager
def retracing(_: str) -> Iterator[None]:
    """The hook that drops all models' graphs when the switch turns, as they would not see it."""
    forget_traces(_all_layers())
    guard_steps()
    try:
        yield
    finally:
        forget_traces(layers := _all_layers())
        if not any(map(is_converted, layers)):
            unguard_steps()
