"""The manual's code runs, and its links lead somewhere."""

import os
import re
import runpy
import shutil
from pathlib import Path

import pytest
from support import threads

import cyops

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
OPTIONAL = {"torch", "onnx", "onnxruntime", "keras", "safetensors"}

every_page = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix()
)


@every_page
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))
    for package in OPTIONAL & set(re.findall(r"^(?:import|from) (\w+)", code, re.M)):
        pytest.importorskip(package)
    for wheel in re.findall(r'"([\w.-]+\.whl)"', code):
        source = Path(os.environ.get("CYOPS_TEST_WHEELS", ""), wheel)
        if not (ROOT / source).exists():
            pytest.skip(f"needs {wheel} in CYOPS_TEST_WHEELS")
        shutil.copy(ROOT / source, tmp_path)
    (tmp_path / "page.py").write_text(code, "utf-8")
    with threads(cyops.get_num_threads()):
        runpy.run_path("page.py", run_name="__main__")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8").lower(), re.M)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@every_page
def test_links_resolve(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text("utf-8"))
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    listed = (ROOT / "README.md").read_text("utf-8").partition("\n## Manual\n")[2]
    for page in PAGES[1:]:
        assert listed.count(f"]({page.relative_to(ROOT).as_posix()})") == 1, page.name


def test_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples/quickstart.py"))
    assert "output (235, 256), final state (2, 3, 128)" in capsys.readouterr().out
