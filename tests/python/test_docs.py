"""Runs the Python samples of the README and docs. A page's samples share one namespace, in order."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SAMPLE = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [page for page in (*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))) if SAMPLE.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for sample in SAMPLE.finditer(text):
        lines_before = "\n" * text.count("\n", 0, sample.start(1))  # so that a traceback points into the page
        exec(compile(lines_before + sample[1], page, "exec"), namespace)
