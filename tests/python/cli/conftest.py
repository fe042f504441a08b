"""Runs the `gatequant` command in the test's own process, on files that torch wrote."""

import pytest
import torch
from cli_helpers import COLS, ENDS, ROWS, snapshot
from safetensors.torch import save_file

from gatequant.cli import execute


class Command:
    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, line, status=0):
        """The standard output of a command line that ends with `status` and no complaint."""
        actual, out, err = self.attempt(line)
        assert (actual, err) == (status, ""), out
        return out

    def refuses(self, line):
        """The one line that a failing command prints. It must leave every file as it was."""
        before = snapshot()
        status, _, err = self.attempt(line)
        assert status == 2
        assert len(err.splitlines()) == 1
        assert snapshot() == before
        return err

    def attempt(self, line):
        self.capsys.readouterr()  # whatever other libraries have printed
        try:
            status = execute(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *self.capsys.readouterr()


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """The tensors of the file "in", in an otherwise empty working folder."""
    monkeypatch.chdir(tmp_path)
    generator = torch.Generator().manual_seed(0)
    tensors = {
        "x": torch.randn(ROWS, 2 * COLS, generator=generator).bfloat16(),
        "scale": torch.rand(COLS, generator=generator) * 30,
        "group_index": torch.tensor(ENDS),
    }
    save_file(tensors, "in")
    return tensors


@pytest.fixture
def command(inputs, capsys):
    return Command(capsys)
