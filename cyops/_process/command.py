"""`python -m cyops`: a script or a module, run as `python` would run it, with the switch on."""

import argparse
import atexit
import builtins
import io
import os
import pkgutil
import runpy
import sys
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from .report import Report
from .switch import profile, turn

# It is what the interpreter calls for -m. The public functions put the old `__main__` back.
_run_module = vars(runpy)["_run_module_as_main"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m cyops",
        "%(prog)s [--precision int16] [--profile] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        "Runs a Python program with its PyTorch and Keras recurrent layers on cyops.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=["float32", "int16"],
        help="int16 lets large layers round the factors of their products, which is faster",
    )
    parser.add_argument(
        "--profile",
        action="store_true",
        help="at the end, print which layers ran on cyops, and for how long, to standard error",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="what to run, and its arguments")
    return parser


def _print_profile_at_exit() -> None:
    """Starts a profile that prints after the program's own exit handlers, but not in its forks."""
    stack, process = ExitStack(), os.getpid()

    def show(report: Report) -> None:
        if os.getpid() == process:
            print(report, file=sys.stderr)

    atexit.register(show, stack.enter_context(profile()))
    atexit.register(stack.close)


def _set_first_path(path: str) -> None:
    """Replaces the working directory that `python -m` put first in `sys.path`, unless -P or -I."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = path


def _run(is_module: bool, name: str, main: ModuleType) -> None:
    # The interpreter makes a script's path absolute, but normalises it only on Windows.
    path = os.path.abspath(name) if os.name == "nt" else os.path.join(os.getcwd(), name)
    if is_module:
        _run_module(name)
    elif pkgutil.get_importer(path) is not None:  # a folder or a zip file, with a __main__.py
        _set_first_path(path)
        sys.path[:0] = [] if sys.path[0] == path else [path]
        _run_module("__main__", False)
    else:
        _set_first_path(os.path.dirname(os.path.realpath(path)))
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        source = loader.get_data(path)
        code = pkgutil.read_code(io.BytesIO(source))
        exec(code or compile(source, path, "exec", dont_inherit=True), vars(main))


def _hide_own_frames(error: BaseException) -> None:
    """Leaves this module's frames out of the traceback that the interpreter will print.

    The interpreter still reports the error and sets the exit status, also for Ctrl-C.
    """
    hook, frames = sys.excepthook, error.__traceback__
    while frames is not None and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next

    def report(kind: Any, value: BaseException, _: Any) -> None:
        sys.excepthook = hook
        hook(kind, value.with_traceback(frames), frames)

    sys.excepthook = report


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    program = options.program[options.program[:1] == ["--"] :]
    if not program:
        parser.print_help()
        return
    if not (options.is_module or os.path.exists(program[0])):
        parser.error(f"there is no script {program[0]!r}")
    # The package has been left empty so far. The next import of it runs all of it.
    del sys.modules["cyops"]
    turn(True, options.precision == "int16")
    if options.profile:
        _print_profile_at_exit()
    sys.argv = ["-m", *program[1:]] if options.is_module else program
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    try:
        _run(options.is_module, program[0], module)
    except BaseException as error:
        _hide_own_frames(error)
        raise
