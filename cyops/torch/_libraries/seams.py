"""The table of other libraries' methods that cyops replaces, and the checks on those libraries."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, wraps
from time import perf_counter
from typing import Any, NamedTuple
from zlib import crc32

from ..._checks import warn
from ..._process.report import NOT_ENABLED, open_reports, record
from ..._process.switch import replaced, setting
from .._bridge.tracing import Leaf, is_compiling
from . import pytorch_crf, transformers_mamba


class Seam(NamedTuple):
    library: str  # the module that defines the class
    name: str  # of the class
    # Each takes the arguments of the method of its name. It gives the results, or as a string the
    # reason why the library must compute them.
    methods: dict[str, Callable[..., Any]]
    helpers: tuple[str, ...]  # the class's methods that the replaced ones call, and ours do not
    functions: tuple[str, ...]  # the library's functions that its methods call, and ours do not
    checksum: int  # of the source of the class and those functions
    version: str  # of the library, which has that source
    label: str  # for a profile, to be formatted with the module


_CONVOLUTION = ("causal_conv1d_forward", "causal_conv1d_fn", "causal_conv1d_update")
SEAMS = [
    Seam(
        "torchcrf",
        "CRF",
        {"forward": pytorch_crf.forward, "decode": pytorch_crf.decode},
        ("_compute_score", "_compute_normalizer", "_viterbi_decode"),
        (),
        0x7429DE34,
        "pytorch-crf 0.7.2",
        "CRF({0.num_tags})",
    ),
    Seam(
        "transformers.models.mamba.modeling_mamba",
        "MambaMixer",
        {"forward": transformers_mamba.mamba},
        (),
        (*_CONVOLUTION, "apply_mask_to_padding_states", "mamba_scan_forward",
         "mamba_selective_scan", "mamba_selective_state_update"),
        0x9C0F89BE,
        "transformers 5.27",
        "MambaMixer({0.hidden_size}), with its projections",
    ),
    Seam(
        "transformers.models.mamba2.modeling_mamba2",
        "Mamba2Mixer",
        {"forward": transformers_mamba.mamba2},
        (),
        (*_CONVOLUTION, "apply_mask_to_padding_states", "mamba2_scan_forward",
         "mamba2_chunk_scan", "mamba2_selective_state_update"),
        0xAC74240D,
        "transformers 5.27",
        "Mamba2Mixer({0.hidden_size}), with its projections",
    ),
]  # fmt: skip


def loaded_classes() -> dict[type, Seam]:
    """The classes that cyops replaces, with their seams, in the libraries that are imported."""
    classes = [getattr(sys.modules.get(seam.library), seam.name, None) for seam in SEAMS]
    return {kind: seam for kind, seam in zip(classes, SEAMS, strict=True) if kind is not None}


def checksum(seam: Seam) -> int | None:
    try:
        source = inspect.getsource(sys.modules[seam.library])
    except (OSError, TypeError):
        return None
    lines, names = source.split("\n"), (seam.name, *seam.functions)
    nodes = [node for node in ast.parse(source).body if getattr(node, "name", None) in names]
    return crc32("".join("".join(lines[n.lineno - 1 : n.end_lineno]) for n in nodes).encode())


@cache
def unknown_version(kind: type) -> str | None:
    """The reason to leave a library's class alone, unless its source is the one that we know."""
    seam = loaded_classes()[kind]
    return None if checksum(seam) == seam.checksum else f"its source is not that of {seam.version}"


def replaced_helper(seam: Seam, module: Any) -> str | None:
    """The reason to leave a module alone, if the program overrides code that ours leaves out."""
    owners = [(module, seam.helpers), (sys.modules[seam.library], seam.functions)]
    for owner, names in owners:
        for name in names:
            if getattr(getattr(owner, name), "__module__", None) != seam.library:
                return f"overrides {name}, which only the library's code calls"
    return None


def _served(seam: Seam, name: str, module: Any, arguments: Any, keywords: Any) -> Any:
    return replaced_helper(seam, module) or seam.methods[name](module, *arguments, **keywords)


class Converted(Leaf):
    """The base that `convert` puts in front of another library's class."""

    def extra_repr(self) -> str:
        return ", ".join(filter(None, [super().extra_repr(), "cyops=float"]))


@cache
def converted_class(kind: type) -> type:
    seam = loaded_classes()[kind]

    def converted(name: str) -> Callable[..., Any]:
        @wraps(getattr(kind, name))
        def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
            outcome = reason or _served(seam, name, self, arguments, keywords)
            if type(outcome) is not str:
                return outcome
            return getattr(super(made, self), name)(*arguments, **keywords)

        return method

    reason = unknown_version(kind)  # as a pickle may meet another version
    members: dict[str, Any] = {name: converted(name) for name in seam.methods}
    if "__repr__" in vars(kind):  # which would not call `extra_repr`
        members["__repr__"] = lambda self: f"{vars(kind)['__repr__'](self)[:-1]}, cyops=float)"
    made: Any = type(kind.__name__, (Converted, kind), members | {"__module__": "cyops.torch"})
    return made


def _for_process(kind: type, seam: Seam, name: str) -> Callable[..., Any]:
    own, reason = vars(kind)[name], unknown_version(kind)

    @wraps(own)
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        outcome = reason or NOT_ENABLED
        if not reason and (setting.is_on or isinstance(self, Converted)):
            outcome = _served(seam, name, self, arguments, keywords)
            if type(outcome) is not str:
                return outcome
        if is_compiling() or not open_reports:
            return own(self, *arguments, **keywords)
        start, results = perf_counter(), own(self, *arguments, **keywords)
        record(seam.label.format(self), False, outcome, start)
        return results

    vars(method)["__prepare_scriptable__"] = lambda: own
    return method


@contextmanager
def serving(library: str) -> Iterator[None]:
    """The hook for `cyops.enable` and `cyops.profile`."""
    with ExitStack() as stack:
        for kind, seam in loaded_classes().items():
            if seam.library != library:
                continue
            for name in seam.methods.keys() & vars(kind):
                stack.enter_context(replaced(kind, name, _for_process(kind, seam, name)))
        yield


def warning(library: str) -> Any:
    """The hook by which `cyops.enable` warns of a library whose source it does not know."""
    for kind, seam in loaded_classes().items():
        if seam.library == library and (reason := unknown_version(kind)):
            warn(f"cyops.enable leaves {seam.name} to PyTorch, as {reason}")
    return nullcontext()
