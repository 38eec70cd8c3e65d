"""Sphinx's settings. `make docs` builds the README, the changelog and docs/ into build/site."""

import os
import re

import cyops

os.environ.setdefault("KERAS_BACKEND", "torch")

project, release = "cyops", cyops.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc, include_patterns = "README", ["README.md", "CHANGELOG.md", "docs/**.md"]
html_theme, html_title, html_show_copyright = "furo", f"cyops {release}", False
default_role = "literal"
myst_heading_anchors = 3
autodoc_typehints, autodoc_member_order, autodoc_preserve_defaults = "none", "bysource", True
napoleon_use_ivar, napoleon_use_rtype, napoleon_use_param = True, False, False
toc_object_entries_show_parents = "hide"


def add_navigation(app: object, name: str, source: list[str]) -> None:
    """The sidebar follows the README's list of pages, so the pages need no directives for it."""
    if name != root_doc:
        return
    for section in source[0].partition("\n## Manual\n")[2].split("\n### ")[1:]:
        caption, pages = (
            section.partition("\n")[0],
            re.findall(r"^\| \[.*?\]\((.*?)\.md\)", section, re.M),
        )
        source[0] += "\n".join(
            ["\n```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```\n"]
        )


def setup(app) -> None:
    app.connect("source-read", add_navigation)
