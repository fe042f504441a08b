"""`gatequant compare`, on dumps with known faults."""

import pytest
import torch
from cli_helpers import ENDS, raw_dump, verdict
from safetensors.torch import save_file

import gatequant as gq


def marked(out):
    return [line.split() for line in out.splitlines() if line.endswith("<")]


@pytest.mark.parametrize("fmt", ["e4m3", "e5m2", "e2m1"])
def test_the_format_is_read_from_the_dtype(command, inputs, fmt):
    save_file(gq.swiglu_mx_quant_with_dual_axis(inputs["x"], ENDS, dst_type=fmt)._asdict(), "dump")
    assert command("compare swiglu in dump").count("equal (9,600 elements)") == 2


def test_flat_renamed_and_one_sided_dumps(command, inputs):
    dump = raw_dump(inputs, dst_type="e1m2")
    save_file({"a": dump["y2"].flatten(), "b": dump["mx_scale2"].view(torch.int8)}, "dump")
    line = "compare swiglu in dump --dst-type e1m2 --y2 a --mx-scale2 b"
    assert "y2 and mx_scale2: equal" in command(f"{line} --axis col")
    assert '"y1"' in command.refuses(line)


def test_names_the_block_and_its_inputs(command, inputs):
    dump = raw_dump(inputs)
    dump["y2"][80, 7] ^= 1
    save_file(dump, "dump")
    out = command("compare swiglu in dump", status=1)
    assert "y1 and mx_scale1: equal" in out
    assert "1 of 384 blocks differ" in out
    assert "first beyond it: column 7, rows 76 to 99 (group 2): one rounding step" in out
    ((row, col, gate, up, _, our_code, _, their_code, _),) = marked(out)
    assert (row, col) == ("80", "7")
    assert [float(gate), float(up)] == pytest.approx(inputs["x"][80, [7, 96 + 7]].tolist())
    assert (our_code, their_code) == (f"({dump['y2'][80, 7] ^ 1:#04x})", f"({dump['y2'][80, 7]:#04x})")
    command("compare swiglu in dump --allow-one-step", status=1)


@pytest.mark.parametrize("fmt", ["e2m1", "e1m2"])
def test_fp4_elements_are_told_apart(command, inputs, fmt):
    dump = raw_dump(inputs, dst_type=fmt)
    dump["y1"][9, 40] ^= 0x40
    save_file(dump, "dump")
    out = command(f"compare swiglu in dump --dst-type {fmt} --allow-one-step", status=1)
    assert "0 within the activation's error bound, 1 beyond it" in out
    assert "row 9, columns 64 to 95: more than one rounding step (up to 4)" in out
    assert [line[:2] for line in marked(out)] == [["9", "81"]]


@pytest.mark.parametrize(
    ("output", "place", "byte", "finding"),
    [
        ("mx_scale1", (5, 1, 0), 0, "row 5, columns 64 to 95: the scales differ"),
        ("mx_scale1", (5, 1, 0), 0, "theirs 2^-127 (byte 0)"),
        ("mx_scale2", (2, 9, 1), 255, "column 9, rows 76 to 99 (group 2): the scales differ"),
        ("mx_scale2", (2, 9, 1), 255, "theirs NaN (byte 255)"),
        ("mx_scale1", (5, 1, 1), 7, "padding should be 0, but is not in 1 byte, first at [5, 1, 1]"),
        ("mx_scale2", (1, 3, 0), 7, "padding should be 0, but is not in 1 byte, first at [1, 3, 0]"),
        ("y1", (0, 0), 0x7F, "a NaN or an infinity on one side only"),
        ("y1", (0, 0), 0x7C, "a NaN or an infinity on one side only"),
    ],
)
def test_faults_that_are_no_rounding(command, inputs, output, place, byte, finding):
    dump = raw_dump(inputs)
    dump[output][place] = byte
    save_file(dump, "dump")
    assert finding in command("compare swiglu in dump --allow-one-step", status=1)


@pytest.mark.parametrize(("value", "flip", "finding"), [(0, 0x80, "sign of a zero"), (torch.nan, 1, "NaN")])
def test_other_encodings_of_the_same_value(command, inputs, value, flip, finding):
    inputs["x"][0, 0] = value
    save_file(inputs, "in")
    dump = raw_dump(inputs)
    dump["y1"][0, 0] ^= flip
    save_file(dump, "dump")
    assert finding in command("compare swiglu in dump", status=1)
    command("compare swiglu in dump --allow-one-step")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (dict(activate_left=False), "--no-activate-left"),
        (dict(scale_alg=1), "--scale-alg 1"),
        (dict(dst_type="e4m3"), "--dst-type e4m3"),
    ],
)
def test_suggests_the_option_that_fits(command, inputs, options, advice):
    save_file(raw_dump(inputs, **options), "dump")
    out = command("compare swiglu in dump", status=1)
    assert verdict(out)[1:] == [f"with {advice}, the dump equals ours"]
    command(f"compare swiglu in dump {advice}")


def test_geglu(command, inputs):
    y = gq.gate_gelu_quant(inputs["x"], inputs["scale"])
    y[3, 5] ^= 1
    save_file({"y": y}, "dump")
    assert "row 3, column 5: one rounding step" in command("compare geglu in dump --allow-one-step", status=1)
    y[2, 1] ^= -128
    save_file({"y": y}, "dump")
    out = command("compare geglu in dump --allow-one-step", status=1)
    assert "0 within the activation's error bound, 2 beyond it" in out
    assert "row 2, column 1: more than one rounding step (up to 128)" in out


def test_dumps_of_the_wrong_kind(command, inputs):
    dump = raw_dump(inputs)
    for change, cause in [
        ({"y2": dump["y2"].T.contiguous()}, "y2 has [96, 100] bytes, but y2 must have [100, 96]"),
        ({"mx_scale2": dump["mx_scale2"].view(8, 96)}, "must have [4, 96, 2]"),
        ({"mx_scale1": dump["mx_scale1"].float()}, "mx_scale1 is F32, but mx_scale1 must be F8_E8M0 or raw bytes"),
    ]:
        save_file(dump | change, "dump")
        assert cause in command.refuses("compare swiglu in dump")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("format_version", "2", "format version 2"),
        ("operator", "gate_gelu_quant", "holds the outputs of gate_gelu_quant"),
        ("option.activate_left", "maybe", 'activate_left="maybe"'),
        ("option.block", "16", 'block="16"'),
    ],
)
def test_metadata_that_cannot_be_followed(command, inputs, key, value, cause):
    save_file(raw_dump(inputs), "dump", {f"gatequant.{key}": value})
    assert cause in command.refuses("compare swiglu in dump")


def test_a_flag_overrides_the_metadata(command):
    command("run swiglu in out --scale-alg 1")
    command("compare swiglu in out --scale-alg 0", status=1)
