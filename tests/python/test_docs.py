"""Runs each page's samples in order, in a copy of the checkout. Its Python samples share one namespace."""

import os
import sys
from pathlib import Path

import pytest

from samples import PAGES, copy_checkout, run_shell, samples_of

# Samples that start several processes keep to the loopback interface.
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(copy_checkout(tmp_path / "checkout"))
    namespace = {"__name__": "__main__"}
    for sample in samples_of(page):
        assert sample.language in ("python", "sh", "c", "cpp", "cmake"), "nothing runs samples of this kind"
        if sample.language == "python":
            exec(compile(sample.code, page, "exec"), namespace)
            printed = capsys.readouterr().out
            assert sample.prints in (None, printed), printed
        elif sample.language == "sh" and not sample.installs:
            run_shell(sample.code, ".", ENVIRONMENT)
