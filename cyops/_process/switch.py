"""Putting cyops into the libraries of a process, for `enable` and `profile`, and taking it out."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from time import perf_counter
from typing import Any, NamedTuple

from .imports import Watcher
from .report import Report, open_reports


@dataclass(slots=True)
class Setting:
    is_on: bool = False
    may_round: bool = False


setting = Setting()


class _Hook(NamedTuple):
    """A context manager, `function(library)`, that is entered while cyops is in the library."""

    library: str
    module: str
    function: str
    for_enable: bool = True
    for_profile: bool = True


_MIXERS = [f"transformers.models.{name}.modeling_{name}" for name in ("mamba", "mamba2")]
_OTHERS = ["torchcrf", *_MIXERS]
_HOOKS = [
    _Hook("torch", "cyops.torch._aten", "serving"),
    _Hook("torch", "cyops.torch._aten", "watching", for_enable=False),
    *[_Hook(name, "cyops.torch._libraries.seams", "serving") for name in _OTHERS],
    *[
        _Hook(name, "cyops.torch._libraries.seams", "warning", for_profile=False)
        for name in _OTHERS
    ],
    _Hook("keras", "cyops.keras._process", "serving"),
    _Hook("keras", "cyops.keras._process", "retracing", for_profile=False),
]
_entered: dict[_Hook, ExitStack] = {}


def _is_recent(library: str) -> bool:
    """Whether the imported library is recent enough for cyops.

    An old PyTorch is an error. An old Keras is only a warning, as TensorFlow may load Keras 2 in a
    program that never uses it.
    """
    version = str(getattr(sys.modules[library], "__version__", ""))
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if library == "torch" and numbers < (2, 7):
        raise RuntimeError(f"cyops needs PyTorch 2.7 or later, got {version}")
    if library == "keras" and numbers < (3, 12):
        warnings.warn(
            f"cyops leaves Keras {version} alone, as it needs 3.12 or later", stacklevel=1
        )
        return False
    return True


def _update(library: str) -> None:
    """Enters the hooks of this library that are wanted now, and leaves the others."""
    for hook in [hook for hook in _HOOKS if hook.library == library]:
        is_wanted = (hook.for_enable and setting.is_on) or (hook.for_profile and open_reports)
        if not is_wanted and hook in _entered:
            _entered.pop(hook).close()
        elif (
            is_wanted and hook not in _entered and _watcher.has_run(library) and _is_recent(library)
        ):
            stack = ExitStack()
            stack.enter_context(getattr(import_module(hook.module), hook.function)(library))
            _entered[hook] = stack


_LIBRARIES = dict.fromkeys(hook.library for hook in _HOOKS)
_watcher = Watcher(_LIBRARIES, _update)


def _update_all() -> None:
    # The list is replaced, as an import in another thread may be going through it.
    others = [finder for finder in sys.meta_path if finder is not _watcher]
    sys.meta_path = [_watcher, *others] if setting.is_on or open_reports else others
    for library in _LIBRARIES:
        _update(library)


def turn(is_on: bool, may_round: bool) -> None:
    """Sets the switch. After an error it is off."""
    if may_round != setting.may_round:  # graphs that were traced hold the old precision
        setting.is_on = False
        _update("keras")
    setting.is_on, setting.may_round = is_on, may_round
    try:
        _update_all()
    except BaseException:
        if is_on:
            turn(False, False)
        raise


def enable(precision: Any = None) -> None:
    """Runs the recurrent layers of every PyTorch and Keras model in this process on cyops.

    The call may come before or after the frameworks are imported and the models are built. No model
    is changed, so checkpoints and pickles still load without cyops. `disable` undoes it.

    Parameters
    ----------
    precision : {"int16", "float32"}, optional
        "int16" lets large layers round the factors of their matrix products to 16 bits, which is
        faster. "float32" takes that permission back. By default the precision stays as it is, and
        at first it is "float32". A precision that `convert` has given a layer wins over this one.

    Raises
    ------
    RuntimeError
        If PyTorch is older than 2.7. If the program imports PyTorch later, that import raises it.
        A Keras older than 3.12 is left alone, with a warning.

    Examples
    --------
    >>> import torch
    >>> cyops.enable()
    >>> y, _ = torch.nn.LSTM(4, 8)(torch.randn(5, 2, 4))  # runs on cyops
    >>> cyops.disable()
    """
    from .._recurrent.precision import permits_rounding

    turn(True, setting.may_round if precision is None else permits_rounding(precision))


def disable() -> None:
    """Undoes `enable`, so that PyTorch and Keras run their own code again.

    It also sets the precision back to "float32". Models that were given to `convert` stay
    converted. If cyops is not enabled, the call does nothing.

    Examples
    --------
    >>> cyops.enable(precision="int16")
    >>> cyops.disable()
    """
    turn(False, False)


@contextmanager
def profile() -> Iterator[Report]:
    """Records the recurrent layers that PyTorch and Keras run in a `with` block, on any thread.

    A profile shows which layers ran on cyops, why the others did not, and how long each took. It
    does not change where the layers run.

    Yields
    ------
    report
        It prints as a table, and has two attributes. `report.seconds` is the duration of the whole
        block, or of as much of it as has run. `report.rows` is a list with the slowest row first.
        A row covers the calls of one kind and size of layer that ran in the same way.

    Notes
    -----
    Each of the `rows` is a named tuple with these fields:

    `recurrence`
        The kind and size of the layer, such as "LSTM(40, 128)".
    `calls`
        The number of forward passes.
    `seconds`
        The time spent in the layer. It includes the backward pass only if the layer ran on cyops.
        It is None for a Keras layer that ran Keras's own loop on JAX or TensorFlow.
    `on_cyops`
        Whether these calls ran on cyops.
    `note`
        The precision if they ran on cyops, and otherwise the reason why they did not.

    Examples
    --------
    >>> import torch
    >>> cyops.enable()
    >>> with cyops.profile() as report:
    ...     y, _ = torch.nn.GRU(4, 8)(torch.randn(5, 2, 4))
    >>> cyops.disable()
    >>> (row,) = report.rows
    >>> row.recurrence, row.calls, row.on_cyops, row.note
    ('GRU(4, 8)', 1, True, 'float32')
    >>> row.seconds <= report.seconds
    True
    """
    report = Report()
    open_reports.append(report)
    try:
        _update_all()
        report._start = perf_counter()
        yield report
    finally:
        report._stop = perf_counter()
        open_reports.remove(report)
        _update_all()


@contextmanager
def replaced(owner: type, name: str, method: Any) -> Iterator[None]:
    """Replaces a method of a library's class for the length of a `with` block.

    If someone else has wrapped `method` by the end, it stays in place, and must then only pass
    calls on.
    """
    own = vars(owner)[name]
    setattr(owner, name, method)
    try:
        yield
    finally:
        if vars(owner).get(name) is method:
            setattr(owner, name, own)
