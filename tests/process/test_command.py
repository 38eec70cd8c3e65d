"""`python -m cyops` runs a program as `python` does."""

import os
import signal
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

import cyops

SHOW = """
    import atexit, sys
    print(sys.argv, sys.path[0], __name__, __file__, __spec__ and __spec__.name, __package__)
    print(sorted(set(vars()) - {"__annotations__"}), type(__loader__).__name__)
    atexit.register(lambda: print(sys.modules["__main__"].SHOWN))
    SHOWN = True
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments, **files):
        for name, code in files.items():
            path = tmp_path / f"{name}.py"
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(code), "utf-8")
        environment = os.environ | {"PYTHONPATH": str(Path(cyops.__file__).parents[1])}
        # A free-threaded Python gives this warning when it loads the kernels.
        environment["PYTHONWARNINGS"] = "ignore:The global interpreter lock"
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "timeout": 600}
        result = subprocess.run([sys.executable, *arguments], text=True, **options)
        return result.returncode, result.stdout, result.stderr

    return run


@pytest.mark.parametrize(
    "program",
    [
        ["tools/main.py", "--profile", "-m", "--", "-h"],
        ["-m", "tools.main", "--precision", "x"],
        ["-m", "tools"],
        ["tools", "a"],
        ["tools.zip"],
    ],
    ids=" ".join,
)
def test_the_program_sees_what_python_shows_it(python, tmp_path, program):
    with zipfile.ZipFile(tmp_path / "tools.zip", "w") as archive:
        archive.writestr("__main__.py", textwrap.dedent(SHOW))
    want = python(*program, **{"tools/main": SHOW, "tools/__main__": SHOW})
    assert want[0] == 0 and python("-m", "cyops", *program) == want


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.exit(7)",
        "raise SystemExit('no data')",
        "def fail():\n    1 / 0\nfail()",
        "def broken(:",
        "import sys; sys.excepthook = lambda *error: print(error[2].tb_lineno)\nraise KeyError",
        "raise KeyboardInterrupt",
    ],
)
def test_it_ends_as_with_python(python, code):
    want = python("main.py", main=code)
    assert want[0] != 0 and python("-m", "cyops", "main.py") == want
    if "Keyboard" in code and sys.platform != "win32":
        assert want[0] == -signal.SIGINT


def test_the_script_comes_before_numpy_and_openmp(python):
    code = """
        import os, sys
        assert not {"numpy", "cyops._kernels"} & set(sys.modules)
        os.environ["OMP_NUM_THREADS"] = "1"
        import pickle, cyops
        assert cyops.get_num_threads() == 1
        assert b"cyops._layers" not in pickle.dumps(cyops.GRU(1, 1))
        assert not {"torch", "keras"} & set(sys.modules)
    """
    assert python("-m", "cyops", "--precision", "INT16", "main.py", main=code) == (0, "", "")


def test_another_package_that_is_run_gets_all_of_cyops(python):
    files = {"app/__init__": "from cyops import LSTM", "app/__main__": "print('ran')"}
    assert python("-m", "app", "cyops", **files) == (0, "ran\n", "")


def test_workers_and_the_report(python):
    code = """
        import multiprocessing, sys

        def is_on():
            from cyops._process.switch import setting
            print(setting.is_on, flush=True)

        if __name__ == "__main__":
            for method in sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()}):
                worker = multiprocessing.get_context(method).Process(target=is_on)
                worker.start()
                worker.join()
            sys.exit(3)
    """
    status, output, errors = python("-m", "cyops", "--profile", "main.py", main=code)
    assert (status, output) == (3, "False\n" if sys.platform == "win32" else "True\nFalse\n")
    assert errors.startswith("cyops saw no recurrent layer") and errors.count("\n") == 1


def test_help_and_mistakes(python):
    status, output, _ = python("-m", "cyops")
    assert status == 0 and "--profile" in output
    status, _, errors = python("-m", "cyops", "absent.py")
    assert status == 2 and "no script 'absent.py'" in errors
    status, _, errors = python("-m", "cyops", "--precision", "int8", "absent.py")
    assert status == 2 and "int16" in errors


@pytest.mark.slow
@pytest.mark.parametrize("first", ["torch", "cyops.torch", "torchcrf"])
def test_a_framework_is_served_however_it_is_imported(python, first):
    pytest.importorskip(first)
    code = f"""
        import {first}, sys, torch
        assert "torch._dynamo" not in sys.modules and "Source" in type(torch.__loader__).__name__
        torch.nn.GRU(3, 4)(torch.ones(5, 2, 3))[0].sum().backward()
    """
    status, _, errors = python("-m", "cyops", "--profile", "main.py", main=code)
    assert status == 0 and "GRU(3, 4)" in errors and "cyops, float32" in errors
