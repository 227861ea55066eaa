"""Runs the Python blocks of each page, in order and in one namespace, as a reader would."""

import re
import sys
import textwrap
import types
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxreplay
from tests import public_names

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```python\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def run_blocks(page, namespace):
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        # With the lines before it, so that a traceback points into the page.
        code = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        exec(compile(code, page, "exec"), namespace)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))],
    ids=lambda page: page.name,
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    # A real module, because dataclasses look up the one that defines them.
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    try:
        run_blocks(page, vars(module))
    finally:
        plt.close("all")


def test_a_failing_block_is_reported_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 0\n```\n```sh\nls -l\n```\n- Then:\n  ```python\n  1 / x\n  ```\n"
    )
    with pytest.raises(ZeroDivisionError) as failure:
        run_blocks(page, {})
    assert failure.traceback[-1].lineno + 1 == 9


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: jaxreplay\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted([*jaxreplay.__all__, "dqn", "offline", "plot", "train"])
    written = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert written == public_names.page(), "Run: python -m tests.public_names"
