"""Each public name has help that a user can read, and an example that works."""

import doctest
import inspect
import pydoc
import re
from importlib import import_module
from importlib.util import find_spec

import pytest
from support import TESTS, threads

import cyops

PACKAGES = {"cyops": "numpy", "cyops.torch": "torch", "cyops.keras": "keras"}


def public(package):
    pytest.importorskip(PACKAGES[package])
    module = import_module(package)
    return {name: getattr(module, name) for name in module.__all__ if name != "__version__"}


def methods(item):
    """The public ones that cyops defines for a class, or for one of its bases."""
    bases = [base for base in getattr(item, "__mro__", ()) if base.__module__.startswith("cyops")]
    names = {name for base in bases for name in vars(base) if name == "__call__" or name[0] != "_"}
    names -= {"__call__", "extra_repr"} if hasattr(item, "extra_repr") else set()
    return {name: getattr(item, name) for name in sorted(names - {*getattr(item, "_fields", ())})}


@pytest.mark.parametrize("package", PACKAGES)
def test_help_and_source(package):
    for name, item in public(package).items():
        assert f"{'class' if inspect.isclass(item) else 'def'} {name}" in inspect.getsource(item)
        assert "Examples\n--------\n" in inspect.getdoc(item), name
        assert max(map(len, pydoc.render_doc(item, renderer=pydoc.plaintext).split("\n"))) < 600
        for method, member in methods(item).items():
            assert inspect.getdoc(member), f"{name}.{method}"


@pytest.mark.parametrize("package", PACKAGES)
def test_every_parameter_is_described(package):
    for name, item in public(package).items():
        if inspect.isfunction(item):
            lines = inspect.getdoc(item).split("\n")
            described = {
                word for line in lines if " : " in line for word in line.split(" : ")[0].split(", ")
            }
            assert set(inspect.signature(item).parameters) <= described, name


@pytest.mark.parametrize("package", PACKAGES)
def test_examples(package, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(cyops.disable)
    runner, parser = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), doctest.DocTestParser()
    texts = {
        inspect.getdoc(part) or "": f"{name} {method}"
        for name, item in public(package).items()
        for method, part in ({"": item} | methods(item)).items()
    }
    with threads(cyops.get_num_threads()):
        for text, name in texts.items():
            if not all(map(find_spec, re.findall(r">>> (?:import|from) (\w+)", text))):
                continue
            names = {"cyops": cyops, "np": import_module("numpy")}
            runner.run(parser.get_doctest(text, names, name, None, 0))
    assert runner.tries and not runner.failures


@pytest.mark.parametrize("package", PACKAGES)
def test_the_reference_lists_each_name(package):
    pages = [page.read_text("utf-8") for page in (TESTS.parent / "docs/reference").glob("*.md")]
    for name in public(package):
        assert sum(page.count(f":: {package}.{name}\n") for page in pages) == 1, name
