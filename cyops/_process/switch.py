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
    """An old PyTorch is an error. Keras 2 is not, as TensorFlow may load it without any use."""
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

    It may come before or after the frameworks are imported and the models are built. No model is
    changed, so checkpoints and pickles still load without cyops.

    With `precision="int16"`, large calls round the factors of their products to 16 bits. "float32"
    takes that back, and None leaves the precision as it is.
    """
    from .._recurrent.precision import permits_rounding

    turn(True, setting.may_round if precision is None else permits_rounding(precision))


def disable() -> None:
    """Undoes `enable`. Models that were given to `convert` stay converted."""
    turn(False, False)


@contextmanager
def profile() -> Iterator[Report]:
    """Records the recurrent layers that PyTorch and Keras run in a `with` block, on any thread.

    It yields a report, which prints as a table. It does not change where the layers run.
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
    """Gives a library's class another method, for a hook.

    If someone has since put theirs round it, it stays, and must then only pass calls on.
    """
    own = vars(owner)[name]
    setattr(owner, name, method)
    try:
        yield
    finally:
        if vars(owner).get(name) is method:
            setattr(owner, name, own)
