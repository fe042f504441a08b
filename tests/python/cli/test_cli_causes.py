"""`gatequant compare` forgives what a correct kernel may do, and names each planted bug."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from cli_helpers import COLS, ENDS, ROWS, raw_dump, verdict
from safetensors.torch import save_file

import gatequant as gq

NAMES = ("y1", "mx_scale1", "y2", "mx_scale2")


def activated(x, error=0.0):
    gate, up = x.double().chunk(2, dim=1)
    return (F.silu(gate) * up * (1 + error)).float().to(x.dtype)


def dump_of(v, fmt, ends=None, **options):
    row, col = gq.mx_quant(v, fmt=fmt, layout="paired", group_ends=ends, **{"scale_rule": "floor"} | options)
    arrays = (row.data, row.scales, col.data, col.scales)
    return {name: array.view(torch.uint8) for name, array in zip(NAMES, arrays, strict=True)}


def cause_of(command, dump, fmt):
    save_file({name: tensor.contiguous() for name, tensor in dump.items()}, "dump")
    result, cause = verdict(command(f"compare swiglu in dump --dst-type {fmt} --allow-one-step", status=1))
    assert result.startswith("FAIL")
    return cause


@pytest.mark.parametrize(
    ("fmt", "flags", "options"),
    [
        ("e4m3", "", {}),
        ("e5m2", "--scale-alg 1", dict(scale_rule="rceil")),
        ("e2m1", "", {}),
        ("e2m1", "--round-mode floor", dict(rounding="floor")),
        ("e1m2", "--round-mode round", dict(rounding="round")),
    ],
)
def test_an_activation_passes_inside_its_bound_and_fails_outside(command, fmt, flags, options):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(1024, 2048, generator=generator).half()
    save_file({"x": x}, "large")
    noise = 2 * torch.randint(2, (1024, 1024), generator=generator).double() - 1
    line = f"compare swiglu large dump --dst-type {fmt} {flags}"
    save_file(dump_of(activated(x, noise * 0.9 * 2**-16), fmt, **options), "dump")
    assert "--allow-one-step passes that" in verdict(command(line, status=1))[0]
    assert verdict(command(f"{line} --allow-one-step"))[0].startswith("PASS")
    save_file(dump_of(activated(x, noise * 2**-13), fmt, **options), "dump")
    command(f"{line} --allow-one-step --axis row", status=1)


def test_a_scale_passes_where_the_bound_explains_it(command):
    # In float16, SiLU(gate) * up lies just at the point from which it rounds up to a power of two.
    gates = torch.arange(0x3C00, 0x4400, dtype=torch.int16).view(torch.float16)
    ups = (1 / F.silu(gates.double())).half()
    x = torch.stack([gates, ups], dim=1)
    save_file({"x": x}, "edge")
    save_file(dump_of(activated(x, 0.9 * 2**-16), "e4m3"), "dump")
    assert "the scales differ" in command("compare swiglu edge dump --dst-type e4m3 --allow-one-step")


def test_right_data_under_misplaced_scales(command, inputs):
    dump = raw_dump(inputs, dst_type="e4m3")
    unpaired = dump["mx_scale2"].transpose(1, 2).flatten()
    assert "right data under misplaced scales" in cause_of(command, dump | {"mx_scale2": unpaired}, "e4m3")
    unwritten = torch.zeros_like(dump["mx_scale1"])
    assert "right data under wrong scales" in cause_of(command, dump | {"mx_scale1": unwritten}, "e4m3")


@pytest.mark.parametrize("offset", [1, -2])
def test_a_constant_scale_offset(command, inputs, offset):
    dump = raw_dump(inputs, dst_type="e2m1")
    dump["mx_scale1"] = torch.where(dump["mx_scale1"] > 0, dump["mx_scale1"].int() + offset, 0).byte()
    assert f"a constant scale offset (their scale bytes are ours {offset:+})" in cause_of(command, dump, "e2m1")


def test_swapped_nibbles(command, inputs):
    dump = raw_dump(inputs, dst_type="e2m1")
    dump["y1"] = dump["y1"] << 4 | dump["y1"] >> 4
    assert "y1 and mx_scale1 have swapped nibbles" in cause_of(command, dump, "e2m1")


@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
def test_transposed_data(command, inputs, fmt):
    dump = raw_dump(inputs, dst_type=fmt)
    turned = [dump["y2"].T]
    if fmt == "e2m1":  # packed down the column, as a product takes it
        codes = torch.stack([dump["y2"] & 15, dump["y2"] >> 4], dim=-1).view(ROWS, COLS).T
        turned.append(codes[:, ::2] | codes[:, 1::2] << 4)
    for data in turned:
        assert "y2 and mx_scale2 have transposed data" in cause_of(command, dump | {"y2": data.flatten()}, fmt)
        save_file(dump | {"y2": data.contiguous()}, "dump")
        assert "is it transposed?" in command.refuses(f"compare swiglu in dump --dst-type {fmt}")


@pytest.mark.parametrize("bug", ["toward", "away from"])
def test_errors_all_on_one_side(command, inputs, bug):
    v = activated(inputs["x"])
    side = gq.mx_quant(v, scale_rule="floor", layout="paired", axes="row").row
    scales = replace(side, data=torch.ones(v.shape).to(side.data.dtype)).dequantize()
    codes, nearest = side.data.view(torch.uint8), side.dequantize().abs()
    if bug == "toward":
        codes = codes - (nearest > v.abs()).byte()
    else:
        above = (codes + 1).view(side.data.dtype).float().abs() * scales
        codes = codes + (nearest + above == 2 * v.abs()).byte()
    assert f"errors all {bug} zero" in cause_of(command, raw_dump(inputs, dst_type="e4m3") | {"y1": codes}, "e4m3")


def test_an_activation_that_is_rounded_before_the_product(command, inputs):
    gate, up = inputs["x"].chunk(2, dim=1)
    unfused = dump_of(F.silu(gate) * up, "e4m3", ENDS)
    dump = raw_dump(inputs, dst_type="e4m3") | {name: unfused[name] for name in NAMES[2:]}
    assert "rounded before it is multiplied" in cause_of(command, dump, "e4m3")


@pytest.mark.parametrize("approximate", ["tanh", "none"])
def test_geglu(command, approximate):
    x, scale = torch.randn(512, 512, generator=torch.Generator().manual_seed(2)).half(), torch.full((256,), 50.0)
    save_file({"x": x, "scale": scale}, "large")
    gate, up = x.chunk(2, dim=1)

    def outcome(error, to_integer, status, order=(0, 1)):
        v = (F.gelu(gate.double(), approximate=approximate) * (1 + error)).float().half() * up
        y = to_integer(v.float().clamp(-2, 2) * scale).to(torch.int8)
        save_file({"y": y.permute(order).flatten()}, "dump")
        flags = f"--approximate {approximate} --constrain --clamp-value 2 --allow-one-step"
        return " ".join(verdict(command(f"compare geglu large dump {flags}", status)))

    assert "only within" in outcome(0.9 * 2**-16, torch.round, 0)
    assert "more than" in outcome(2**-13, torch.round, 1)
    assert "errors all toward zero" in outcome(0, torch.trunc, 1)
    assert "transposed data" in outcome(0, torch.round, 1, order=(1, 0))
