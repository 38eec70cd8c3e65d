"""Trying each of cyops's modes on copies of a user's model."""

import statistics
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .._checks import Array
from .._process.report import table
from .._process.switch import profile, setting, turn
from ._cells.randomness import RandomState
from ._convert import convert, has_subclasses, large_linears, modules_of, quantize, revert

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 15
_MASK_SIZE = 1e4  # an unchanged number of this size is a mask's, and would hide any error
_TURN_SECONDS = 0.05  # for which a quick `run` is repeated
_ENOUGH_SECONDS = 10  # after which no more than the least rounds are run


class Mode(NamedTuple):
    """A row of a comparison. The figures are None if the mode failed."""

    code: str
    seconds: float | None  # of one run
    speed: float | None  # as times that of stock
    error: float | None
    note: str


class Comparison(list[Mode]):
    """The rows that `compare` gives, with stock first. Printing it gives a table."""

    def __repr__(self) -> str:
        lines = [("Mode", "Seconds", "Speed", "Error", "")]
        for code, seconds, speed, error, note in self:
            figures = ("-", "-", "-")
            if seconds is not None:
                figures = (f"{seconds:.3g}", f"{speed:.2f}x", f"{error:.1e}" if error else "0")
            lines.append((code, *figures, note))
        legend = "The error is that of the worst result, relative to the size of stock's."
        return f"{table(lines, '<>>><')}\n{legend}"


@dataclass
class _Trial:
    code: str
    model: Any = None  # None once it has failed
    error: float = 0.0
    note: str = ""
    seconds: list[float] = field(default_factory=list)

    @contextmanager
    def attempt(self, may_fail: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not may_fail:
                raise
            self.model = None
            self.note = f"failed: {' '.join(str(error).split()) or type(error).__name__}"


def _modes(model: torch.nn.Module) -> list[tuple[Any, tuple[str, ...], dict[str, Any]]]:
    """The modes that suit the model, each as a function, its further arguments and its keywords."""
    shared = {"subclasses": True} if has_subclasses(model) else {}
    is_recurrent = any(isinstance(module, torch.nn.RNNBase) for module in model.modules())
    modes: list[Any] = [(convert, (), shared)]
    if is_recurrent:
        modes.append((convert, (), {"precision": "int16", **shared}))
    for linear in [*[{}] * is_recurrent, *[{"linear": True}] * bool(large_linears(model))]:
        modes += [(quantize, (dtype,), shared | linear) for dtype in ("float32", "int16", "int8")]
    return modes


def _code(function: Any, arguments: tuple[str, ...], keywords: dict[str, Any]) -> str:
    parts = ["model", *map(repr, arguments), *[f"{k}={v!r}" for k, v in keywords.items()]]
    return f"cyops.torch.{function.__name__}({', '.join(parts)})".replace("'", '"')


def _arrays(result: Any) -> list[Array]:
    """Copies of the numbers in a nest. Anything else in it, such as a cache, is left out."""
    if isinstance(result, torch.Tensor):
        is_narrow = result.is_floating_point() and result.element_size() < 4
        return [(result.float() if is_narrow else result).detach().cpu().clone().numpy()]
    if is_dataclass(result):
        result = [getattr(result, item.name) for item in fields(result)]
    if isinstance(result, (Mapping, list, tuple)):
        items = result.values() if isinstance(result, Mapping) else result
        return [array for item in items for array in _arrays(item)]
    is_numeric = isinstance(result, (int, float)) or hasattr(result, "__array__")
    return [array] if is_numeric and (array := np.array(result)).dtype.kind in "biufc" else []


def _error(results: list[Array], stock: list[Array]) -> float:
    """The worst relative error of the reals, or the share of the whole numbers that differ."""
    if [array.shape for array in results] != [array.shape for array in stock]:
        return np.inf
    errors, differing, count = [0.0], 0, 0
    for got, want in zip(results, stock, strict=True):
        differs = (got != want) & ((got == got) | (want == want))
        if want.dtype.kind in "biu":
            differing, count = differing + int(differs.sum()), count + differs.size
        elif differs.any():
            got, want = [part.astype(np.result_type(part, np.float64)) for part in (got, want)]
            counts = np.isfinite(want) & (differs | (abs(want) < _MASK_SIZE))
            with np.errstate(all="ignore"):
                gap = np.linalg.norm((got - want)[differs]) / np.linalg.norm(want[counts])
            errors.append(float(gap) if gap == gap else np.inf)
    return max(*errors, differing / max(count, 1))


def _turn(run: Callable[[], Any], reseed: Callable[[], None]) -> float:
    """The median seconds of a run, over as many runs as fill one turn."""
    times: list[float] = []
    while sum(times) < _TURN_SECONDS and len(times) < 1000:
        reseed()
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return statistics.median(times)


def _show_progress(text: str) -> None:
    print(f"\r{text:<60}\r", end="", file=sys.stderr, flush=True)


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` copy a model that holds results with a graph, such as its last state."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def _copy(model: Any) -> Any:
    with _Detaching():
        return deepcopy(model)


def _first_runs(model: Any, run: Callable[[Any], Any], reseed: Callable[[], None]) -> list[_Trial]:
    """Makes a trial for each mode, and runs it once to find its error.

    Each copy of the model is made before any has run, as `run` may train it.
    """
    stock, modes = revert(_copy(model)), _modes(model)
    trials = [_Trial("stock", stock)]
    for number, (change, arguments, keywords) in enumerate(modes):
        trials.append(trial := _Trial(_code(change, arguments, keywords)))
        with trial.attempt(may_fail=True), warnings.catch_warnings():
            if number:  # the first mode has warned of what is left alone
                warnings.filterwarnings("ignore", r".*cyops\.torch\.")
            trial.model = change(_copy(stock), *arguments, **keywords)
    want: list[Array] = []
    for number, trial in enumerate(trials):
        _show_progress(f"cyops.torch.compare: checking mode {number + 1} of {len(trials)}")
        if trial.model is None:
            continue
        with trial.attempt(may_fail=number > 0), profile() as report:
            reseed()
            results = _arrays(run(trial.model))
            if not (want := want or results):
                raise TypeError("run must return tensors or arrays, or a nest of them, got none")
            trial.error = _error(results, want)
            if number and not any(row.on_cyops for row in report.rows):
                trial.note = "nothing ran on cyops"
    return trials


def compare(model: torch.nn.Module, run: Callable[[Any], Any]) -> Comparison:
    """Measures how fast and how exact a model would be in each of cyops's modes.

    The modes are stock PyTorch, `convert` and `quantize`, in each precision that suits the model.
    Each mode gets its own copy of the model. The model and the global random state stay as they
    were.

    Parameters
    ----------
    model : torch.nn.Module
        The model to copy. It may be converted or frozen already.
    run : callable
        `run(model)` does a typical piece of work with the copy that it is given. It returns tensors
        or arrays, which may be nested in lists, tuples, dicts and dataclasses. It is called several
        times for each mode, in turns and with the same seeds.

    Returns
    -------
    list of named tuples
        A row for each mode, with stock PyTorch first. The list prints as a table.

    Notes
    -----
    Each row has these fields. If the mode failed, its three figures are None.

    `code`
        The line of code that selects the mode, or "stock".
    `seconds`
        The median time of one run.
    `speed`
        How many times as fast as stock PyTorch the mode is.
    `error`
        The error of the worst result, relative to the norm of stock PyTorch's. For results that are
        whole numbers, it is the share of them that differ.
    `note`
        Why the mode failed, or that nothing ran on cyops. Otherwise it is empty.

    Examples
    --------
    >>> import torch
    >>> import cyops.torch
    >>> x = torch.randn(9, 3, 8)
    >>> stock, converted, *others = cyops.torch.compare(torch.nn.GRU(8, 16), lambda model: model(x))
    >>> converted.code, converted.error < 1e-5
    ('cyops.torch.convert(model)', True)
    """
    modules_of(model)
    if not callable(run):
        raise TypeError(f"run must be a function of the model, got {type(run).__name__}")
    with ExitStack() as at_end:
        at_end.callback(_show_progress, "")
        at_end.callback(reseed := RandomState().restore)
        at_end.callback(turn, setting.is_on, setting.may_round)
        turn(False, False)
        trials, start = _first_runs(model, run, reseed), perf_counter()
        for number in range(_MOST_ROUNDS):
            if number >= _LEAST_ROUNDS and perf_counter() - start > _ENOUGH_SECONDS:
                break
            _show_progress(f"cyops.torch.compare: timing, round {number + 1}")
            for trial in [trial for trial in trials if trial.model is not None]:
                with trial.attempt(may_fail=trial is not trials[0]):
                    trial.seconds.append(_turn(partial(run, trial.model), reseed))
    return Comparison(_row(trial, trials[0]) for trial in trials)


def _row(trial: _Trial, stock: _Trial) -> Mode:
    if trial.model is None:
        return Mode(trial.code, None, None, None, trial.note)
    speed = statistics.median(np.divide(stock.seconds, trial.seconds).tolist())
    return Mode(trial.code, statistics.median(trial.seconds), speed, trial.error, trial.note)
