"""Ctrl-C under JAX, which runs a program that has callbacks on the thread that calls it.

Python would then handle a signal inside a callback, where XLA turns the exception into a failure
of the program. Keras donates the model's arrays to each step, so they would be lost with it.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any


@contextmanager
def signals_held() -> Iterator[list[int]]:
    """Python's handlers of SIGINT and SIGTERM wait for the end. Yields the signals that wait.

    Only the first of each waits, so that a second Ctrl-C can stop a block that hangs.
    """
    held: list[int] = []

    def hold(handler: Any, number: int, frame: Any) -> None:
        signal.signal(number, handler)
        held.append(number)
        at_end.callback(handler, number, frame)

    with ExitStack() as at_end, ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(number)
            if callable(handler) and threading.current_thread() is threading.main_thread():
                restore.callback(signal.signal, number, handler)
                signal.signal(number, partial(hold, handler))
        yield held


def run_whole_step(model: Any, step: Callable[..., Any], state: Any, batches: Any) -> Any:
    """One step of `fit`, `evaluate` or `predict`, after which a signal finds the model whole."""
    with signals_held() as held:
        results, state = step(state, batches)
        if held:
            # `evaluate` has no optimiser's state, and `predict` has no metrics either.
            groups = [model.trainable_variables, model.non_trainable_variables]
            if len(state) == 4:
                groups.append(model.optimizer.variables)
            for variables, values in zip([*groups, model.metrics_variables], state, strict=False):
                for variable, value in zip(variables, values, strict=True):
                    variable.assign(value)
            model._jax_state = None  # or Keras would put the donated arrays back
    return results, state
