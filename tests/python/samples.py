"""The Python and shell samples of the README and docs. tests/install/check.sh runs the C and C++ ones."""

import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(?!text)(\S*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?|^```text\n.*?^```\n", re.M | re.S)
INSTALLS = re.compile(r"^(pip|git|cmake|python3 -m venv) ", re.M)


class Sample(NamedTuple):
    language: str
    code: str  # after blank lines, so that an error's line number is the page's
    prints: str | None

    @property
    def installs(self):
        """Whether it builds or installs, which takes minutes and is left to tests/package."""
        return self.language == "sh" and bool(INSTALLS.search(self.code))


def samples_of(page):
    text = page.read_text()
    blocks = [block for block in BLOCK.finditer(text) if block[1] is not None]
    return [Sample(block[1], "\n" * text.count("\n", 0, block.start(2)) + block[2], block[3]) for block in blocks]


def copy_checkout(destination):
    made = shutil.ignore_patterns(".deps", ".git", ".venv", ".*_cache", "__pycache__", "build", "dist")
    return shutil.copytree(ROOT, destination, ignore=made)


def run_shell(code, folder, environment):
    """`make` only plans its work: its targets are these tests, or take long, or need a GPU."""
    script = f'make() {{ command make --dry-run "$@"; }}; {code}'
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{code.strip()}\n{done.stdout}{done.stderr}"
    return done.stdout
