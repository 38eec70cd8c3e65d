"""The layers of the source keep to what they say of themselves."""

import ast
import inspect
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest
from support import TESTS

import cyops
from cyops._kernels import FLOAT32, beam_search, host

PACKAGE = TESTS.parent / "cyops"
KERNELS = PACKAGE / "_kernels"
FOLDERS = {path.parent.name: path.parent for path in KERNELS.rglob("index.pyx")}


def code_of(folder):
    text = "".join(path.read_text("utf-8") for path in FOLDERS[folder].glob("*.p[yx][xd]"))
    return re.sub(r'(?s)""".*?"""|#[^\n]*', "", text)


def listed(folder, title):
    index = (FOLDERS[folder] / "index.pyx").read_text("utf-8")
    return set(re.findall(r"\w+", re.search(rf"# {title}: ([^.]*)\.", index)[1]))


@pytest.mark.parametrize("user", FOLDERS)
def test_a_kernel_folder_uses_only_what_it_is_offered(user):
    used = set(re.findall(r"(?<![.\w])([a-z]\w*(?=\()|[A-Z]\w+)", code_of(user)))
    for owner in FOLDERS.keys() - {user}:
        functions_and_types = r"^cp?def [^(\n=]*?(\w+)[(:]|^    ([A-Z_]+)\b"
        found = re.findall(functions_and_types, code_of(owner), re.M)
        borrowed = used & {name for pair in found for name in pair}
        assert not borrowed or owner in listed(user, "May use"), (owner, borrowed)
        if "everything" not in listed(owner, "Offers"):
            assert borrowed <= listed(owner, "Offers")


# Each part of the package, and the parts that it may import. Any may import the files at the top.
MAY_IMPORT = {
    "": "_kernels",
    "__main__": "_process",
    "_process": "_recurrent",
    "_row_conv_stream": "_kernels _ops",
    "_kernels": "",
    "_recurrent": "_kernels",
    "_dense": "_kernels",
    "_cells": "_kernels",
    "_ops": "_kernels _recurrent",
    "_formats": "_dense _recurrent",
    "_layers": "_dense _formats _recurrent",
    "_decoding": "_formats _kernels _ops",
    "torch._bridge": "_kernels _process",
    "torch._recurrent": "_kernels _process _recurrent torch._bridge",
    "torch._cells": "_cells _process torch._bridge",
    "torch._frozen": "_dense _layers _process torch._bridge torch._recurrent",
    "torch": (
        "_kernels _ops _process _recurrent "
        "torch._bridge torch._cells torch._frozen torch._recurrent"
    ),
    "keras": "_formats _process _recurrent torch._bridge",
}
FRAMEWORKS = ("torch", "keras", "jax", "tensorflow")
PUBLIC = {"cyops", *[f"cyops.{name}" for name in cyops.__all__ if name != "__version__"]}


def part_of(module):
    inside = [part for part in MAY_IMPORT if f"{module}.".startswith(f"cyops.{part}.")]
    return max(inside, key=len, default="")


def upward_imports(module, source):
    """Those of the module's imports, in any form, that its part may not make."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            names += [f"{origin}.{alias.name}" for alias in node.names]
    own = part_of(module)
    allowed = {"", own, *MAY_IMPORT[own].split()}
    frameworks = () if own.startswith(("torch", "keras")) else FRAMEWORKS
    return [
        name
        for name in names
        if part_of(name) not in allowed or name in PUBLIC or name.split(".")[0] in frameworks
    ]


def test_imports_point_down():
    for path in {*PACKAGE.rglob("*.py")} - {PACKAGE / "__init__.py"}:
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        assert not upward_imports(module, path.read_text("utf-8")), module


@pytest.mark.parametrize(
    ("module", "line"),
    [
        ("cyops._ops.crf", "from .._layers.linear import Linear"),
        ("cyops._ops.crf", "from .. import _layers"),
        ("cyops._ops.crf", "from .. import LSTM"),
        ("cyops._ops.crf", "import torch"),
        ("cyops._lod", "import cyops._ops.crf"),
        ("cyops._dense.spec", "def late(): from cyops._decoding import decoder"),
        ("cyops.torch._bridge.tensors", "from .._frozen.packed import Frozen"),
        ("cyops.torch._recurrent.frame", "from .._crf import CRF"),
    ],
)
def test_an_upward_import_would_be_seen(module, line):
    assert upward_imports(module, line)


def test_only_the_bridge_asks_who_is_tracing():
    questions = r"\.compiler\.|\.jit\.is_|\.fx\b|is_followed|is_exporting|needs_standard_op"
    askers = {
        path.parent.name
        for path in (PACKAGE / "torch").rglob("*.py")
        if re.search(questions, path.read_text("utf-8"))
    }
    assert askers == {"_bridge"}


def test_pytorchs_private_names_are_in_one_file():
    """Any other private attribute must be one that cyops itself defines, or a named tuple's."""
    source = "".join(path.read_text("utf-8") for path in PACKAGE.rglob("*.py"))
    own = set(re.findall(r"(?:def |self\.|^ +(?=\w+(?: =|:) ))(_\w+)", source, re.M))
    own |= {"_asdict", "_fields", "_make", "_replace"}
    users = set()
    for path in (PACKAGE / "torch").rglob("*.py"):
        if set(re.findall(r"(?<=[\w)\]]\.)_[A-Za-z]\w*", path.read_text("utf-8"))) - own:
            users.add(path.name)
    assert users == {"private.py"}


@pytest.mark.parametrize(
    ("stub", "module"),
    [("kernels.pyi", FLOAT32), ("host.pyi", host), ("beam_search.pyi", beam_search)],
)
def test_the_stubs_have_the_real_signatures(stub, module):
    body = ast.parse((Path(cyops.__file__).parent / "_kernels" / stub).read_text("utf-8")).body
    body += [item for node in body if getattr(node, "name", "") == "Kernels" for item in node.body]
    declared = {
        node.name: [a.arg for a in node.args.args if a.arg != "self"]
        + [f"*{a.arg}" for a in node.args.kwonlyargs]
        for node in body
        if isinstance(node, ast.FunctionDef)
    }
    real = {
        name: [
            "*" * (p.kind is p.KEYWORD_ONLY) + p.name
            for p in inspect.signature(function).parameters.values()
        ]
        for name, function in vars(module).items()
        if inspect.isroutine(function) and not name.startswith("_")
    }
    assert declared == real


def test_tests_import_no_tests():
    for path in TESTS.rglob("*.py"):
        assert not re.findall(r"(?:import|from) test_\w+", path.read_text("utf-8")), path
