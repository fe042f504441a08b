"""Ways in which a command can drop an option or rows, lose a file, or obey a file's text."""

import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import gatequant as gq
from gatequant.cli.files import write_tensors

UNRULY = "a\x1b[2J\x07\x9b\u202e<&$"
SPELLED = r"a\x1b[2J\x07\x9b\u202e<&$"


def rewrite_metadata(path, **options):
    metadata = safe_open(path, "pt").metadata() | {f"gatequant.option.{name}": text for name, text in options.items()}
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {key: text for key, text in metadata.items() if text is not None})


def test_a_clamp_value_is_never_dropped(command, inputs):
    assert "without --constrain" in command.refuses("run geglu in out --clamp-value 0.5")
    command("run geglu in out --no-constrain --clamp-value 0.5")
    assert torch.equal(load_file("out")["y"], gq.gate_gelu_quant(inputs["x"], inputs["scale"]))
    command("compare geglu in out")  # its metadata records both
    assert "without --constrain" in command.refuses("compare geglu in out --clamp-value 0.5")
    command("run geglu in out --constrain --clamp-value 0.5")
    command("compare geglu in out --clamp-value 0.25", status=1)
    rewrite_metadata("out", constrain=None)
    assert "without --constrain" in command.refuses("compare geglu in out")


def test_other_options_that_would_do_nothing(command):
    command("run swiglu in out")
    assert "--y2 names a side" in command.refuses("compare swiglu in out --axis row --y2 y1")
    assert "belong to swiglu" in command.refuses("bench 4x4 --operator geglu --groups 2")


@pytest.mark.parametrize("ends", [[50, 50], [99], []])
@pytest.mark.parametrize("flags", ["", "--group-index group_index"])
def test_report_drops_no_rows(command, inputs, ends, flags):
    save_file(inputs | {"group_index": torch.tensor(ends, dtype=torch.int64)}, "short")
    assert "not counts" in command.refuses(f"report short {flags}")


@pytest.mark.parametrize(
    ("name", "fmt"),
    [("float4_e2m1fn", "e2m1"), ("float4_e2m1fn_x2", "e2m1"), ("float8_e4m3fn", "e4m3"), ("float8_e5m2", "e5m2")],
)
def test_a_dtype_name_writes_its_format(command, name, fmt):
    command(f"run swiglu in by_dtype --dst-type {name}")
    command(f"run swiglu in by_format --dst-type {fmt}")
    assert Path("by_dtype").read_bytes() == Path("by_format").read_bytes()


@pytest.mark.parametrize("line", ["run swiglu in out", "compare swiglu in in", "bench 4x4"])
@pytest.mark.parametrize("name", ["uint8", "e3m4"])
def test_a_name_of_no_single_format_is_refused(command, line, name):
    assert f'"{name}" does not name one of' in command.refuses(f"{line} --dst-type {name}")


def test_only_our_own_output_is_replaced_unasked(command, inputs):
    save_file(inputs, "weights")
    Path("notes").write_text("kept")
    command("run geglu in ours")
    save_file({"y": load_file("ours")["y"], **inputs}, "extended", safe_open("ours", "pt").metadata())
    for name in ("weights", "notes", "extended"):
        assert "--force" in command.refuses(f"run swiglu in {name}")
        command(f"run swiglu in {name} --force")
        assert "y1" in load_file(name)
    Path("empty").touch()
    for name in ("ours", "empty"):
        command(f"run swiglu in {name}")
    assert "it is the input file" in command.refuses("run swiglu in in --force")


@pytest.mark.parametrize("name", ["figure.png", "figure.svg", "figure.pdf"])
def test_only_our_own_plot_is_replaced_unasked(command, name):
    Path(name).write_text("kept")
    assert "--force" in command.refuses(f"report in --format nvfp4 --plot {name}")
    command(f"report in --format nvfp4 --plot {name} --force")
    command(f"report in --format nvfp4 --plot {name}")


def test_a_files_text_stays_text(command, inputs, monkeypatch):
    save_file({UNRULY: inputs["x"]}, UNRULY, {UNRULY: f"two\nlines{UNRULY}"})
    monkeypatch.setattr("gatequant.cli.console.QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    for line in (
        f"info {UNRULY}",
        f"info absent{UNRULY}",
        f"info in {UNRULY}",
        f"run swiglu {UNRULY} out",
        f"run swiglu {UNRULY} out{UNRULY} --x {UNRULY}",
        f"compare swiglu {UNRULY} out{UNRULY}",
        f"report {UNRULY} --plot figure.svg",
    ):
        shown = "".join(command.attempt(line)[1:])
        assert SPELLED in shown
        assert not set(shown) & set("\x07\x9b\u202e")
    assert r"two\nlines" in command(f"info {UNRULY}")
    ElementTree.parse("figure.svg")


@pytest.mark.parametrize("shape", [(4, 25, 96), (100, 96), (1, 100, 96), (9600,)])
def test_a_dump_may_keep_the_inputs_leading_dimensions(command, inputs, shape):
    save_file(inputs | {"x": inputs["x"].view(4, 25, -1)}, "batched")
    save_file({"y": gq.gate_gelu_quant(inputs["x"], inputs["scale"]).view(shape)}, "dump")
    assert "equal (9,600 elements)" in command("compare geglu batched dump")


def test_arrays_of_any_order_are_written_row_major(tmp_path):
    matrix = np.arange(12, dtype=np.float32).reshape(3, 4)
    arrays = {"column_major": np.asfortranarray(matrix), "column": matrix[:, 1], "reversed": matrix[::-1, ::-1]}
    with (tmp_path / "out").open("wb") as file:
        write_tensors(file, {name: ("F32", array) for name, array in arrays.items()}, {})
    for name, tensor in load_file(tmp_path / "out").items():
        assert tensor.tolist() == arrays[name].tolist()
