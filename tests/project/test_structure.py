"""The layers of the source keep to what they say of themselves."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from support import TESTS

import cyops
from cyops._kernels import FLOAT32, beam_search, host

PACKAGE = TESTS.parent / "cyops"
KERNELS = PACKAGE / "_kernels"
INDICES = {path.parent.name: path.read_text("utf-8") for path in KERNELS.glob("*/index.pyx")}


def code_of(folder):
    text = "".join(path.read_text("utf-8") for path in (KERNELS / folder).glob("*.p[yx][xd]"))
    return re.sub(r'(?s)""".*?"""|#[^\n]*', "", text)


def listed(folder, title):
    return set(re.findall(r"\w+", re.search(rf"# {title}: ([^.]*)\.", INDICES[folder])[1]))


@pytest.mark.parametrize("user", INDICES)
def test_a_kernel_folder_uses_only_what_it_is_offered(user):
    used = set(re.findall(r"(?<![.\w])([a-z]\w*(?=\()|[A-Z]\w+)", code_of(user)))
    for owner in INDICES.keys() - {user}:
        functions_and_types = r"^cp?def [^(\n=]*?(\w+)[(:]|^    ([A-Z_]+)\b"
        found = re.findall(functions_and_types, code_of(owner), re.M)
        borrowed = used & {name for pair in found for name in pair}
        assert not borrowed or owner in listed(user, "May use"), (owner, borrowed)
        if "everything" not in listed(owner, "Offers"):
            assert borrowed <= listed(owner, "Offers")


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("_formats", "_layers|_ops|torch"),
        ("_recurrent", "_layers|_formats|_dense|_ops|torch"),
        ("_dense", "_layers|_formats|_recurrent|_ops|torch"),
        ("_ops", "_layers|_formats|torch"),
        ("torch", "_formats|keras"),
        ("keras", "_layers|_ops"),
    ],
)
def test_imports_point_down(folder, forbidden):
    for path in (PACKAGE / folder).glob("*.py"):
        assert not re.findall(rf"from \.\.({forbidden})\b", path.read_text("utf-8")), path


def test_pytorchs_private_names_are_in_one_file():
    """Any other private attribute must be one that cyops itself defines, or a named tuple's."""
    source = "".join(path.read_text("utf-8") for path in PACKAGE.rglob("*.py"))
    own = set(re.findall(r"(?:def |self\.|^ +(?=\w+(?: =|:) ))(_\w+)", source, re.M))
    own |= {"_asdict", "_fields", "_make", "_replace"}
    users = set()
    for path in (PACKAGE / "torch").glob("*.py"):
        if set(re.findall(r"(?<=[\w)\]]\.)_[A-Za-z]\w*", path.read_text("utf-8"))) - own:
            users.add(path.name)
    assert users == {"_private.py"}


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
