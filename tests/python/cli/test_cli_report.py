"""`gatequant report`, against figures worked out by hand and with torch."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from checkpoint_helpers import save_folder
from cli_helpers import ENDS
from safetensors.torch import save_file

import gatequant as gq
from gatequant.cli import quality


def table(out):
    """(format, rule) -> median and whole SNR, saturated and underflow: along rows, then down columns."""
    lines = [line.split() for line in out.splitlines() if line.endswith(("%", "-"))]
    return {tuple(line[:2]): line[2:] for line in lines}


def results(out, name):
    rows = json.loads(out)["tensors"][name]["results"]
    return {(row["format"], row["scale_rule"], row["axis"]): row for row in rows}


def assert_figures(row, exact, decoded):
    error = decoded.double() - exact
    by_row = 20 * (exact.norm(dim=1) / error.norm(dim=1)).log10()
    assert row["median_row_snr_db"] == pytest.approx(by_row.median().item(), abs=0.001)
    assert row["whole_snr_db"] == pytest.approx(20 * (exact.norm() / error.norm()).log10().item(), abs=0.001)
    assert row["underflow_percent"] == pytest.approx(100 * ((decoded == 0) & (exact != 0)).double().mean().item())


def test_counts_on_a_known_block(command):
    # In E2M1 at scale 1, 7 is clipped to 6 and 0.125 vanishes. At scale 2, 7 becomes 8.
    save_file({"v": torch.tensor([[7.0, 0.125, 0.0, 2.0]])}, "known")
    figures = table(command("report known"))
    assert len(figures) == 34
    assert figures["e2m1", "floor"][:4] == ["17.18", "17.18", "25.000%", "25.000%"]
    assert figures["e2m1", "rceil"][:4] == ["17.18", "17.18", "0.000%", "25.000%"]
    assert figures["e2m1", "floor"][4:] == ["17.24", "17.24", "25.000%", "0.000%"]
    assert figures["e4m3", "rceil"] == ["exact", "exact", "0.000%", "0.000%"] * 2


@pytest.mark.parametrize(
    ("activation", "gate"),
    [(None, None), ("silu", "left"), ("gelu_tanh", "right"), ("gelu", "left"), ("relu2", "left")],
)
def test_tiles_and_groups_give_the_whole_matrix_figures(command, monkeypatch, activation, gate):
    monkeypatch.setattr(quality, "TILE_ELEMENTS", 128 * 128)
    x, ends = torch.randn(300, 400, generator=torch.Generator().manual_seed(0)).bfloat16(), [*ENDS, 300]
    save_file({"x": x, "group_index": torch.tensor(ends)}, "tall")
    flags = f" --activation {activation} --gate {gate}" if activation else ""
    left, right = x.double().chunk(2, dim=1)
    exact = {None: x.double(), "silu": F.silu(left) * right, "gelu_tanh": F.gelu(right, approximate="tanh") * left}
    exact |= {"gelu": F.gelu(left) * right, "relu2": left.relu().square() * right}
    for (fmt, rule, axis), row in results(command(f"report tall --json{flags}"), "x").items():
        mx = dict(fmt=fmt, scale_rule=None if rule == "amax" else rule, group_ends=ends)
        pair = gq.glu_mx_quant(x, activation=activation, gate=gate, **mx) if activation else gq.mx_quant(x, **mx)
        assert_figures(row, exact[activation], getattr(pair, axis).dequantize())
        if rule == "rceil" or fmt == "fp8_block":
            assert row["saturated_percent"] == 0


def test_one_large_token_does_not_hide_the_rest(command):
    v = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    v[0, 0] = 4096
    save_file({"v": v}, "spike")
    out = command("report spike --format mxfp4 --axis row")
    median, whole = map(float, table(out)["e2m1", "rceil"][:2])
    assert (17 < median < 20, whole > 45) == (True, True)
    assert 17 < float(out.splitlines()[3].split()[-1]) < 20


@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_figures_do_not_depend_on_magnitude(command, inputs, size):
    save_file({"x": inputs["x"] * size}, "scaled")
    line = "--format e4m3 --group-index="
    assert table(command(f"report scaled {line}")) == table(command(f"report in {line}"))


def test_non_finite_blocks_are_counted_apart(command):
    v = torch.ones(40, 40)
    v[35, 1] = torch.nan
    save_file({"v": v}, "nan")
    out = command("report nan --format e4m3")
    assert table(out)["e4m3", "floor"] == ["exact", "exact", "0.000%", "0.000%"] * 2
    assert "row: up to 32 elements" in out
    assert "col: up to 8 elements" in out
    row = results(command("report nan --json"), "v")["e4m3", "floor", "row"]
    assert (row["lost"], row["whole_snr_db"]) == (32, "exact")


@pytest.mark.parametrize("v", [torch.zeros(0, 4), torch.zeros(4, 0), torch.zeros(2, 2), torch.full((2, 2), torch.inf)])
def test_no_signal(command, v):
    save_file({"v": v}, "none")
    assert table(command("report none"))["e2m1", "even"][::4] == ["-", "-"]
    assert results(command("report none --json"), "v")["e2m1", "even", "row"]["whole_snr_db"] is None


def test_an_odd_width_leaves_out_packed_formats(command):
    save_file({"v": torch.ones(2, 3)}, "odd")
    out = command("report odd --plot figure.png")
    assert {fmt for fmt, _ in table(out)} == {"e4m3", "e5m2", "fp8_block"}
    assert "no e2m1: " in out
    assert "cannot quantize v" in command.refuses("report odd --format nvfp4")


def test_many_tensors_give_a_short_ranking_and_a_labelled_plot(command):
    generator = torch.Generator().manual_seed(0)
    tensors = {f"layers.{n}.w": torch.randn(2, 8, 64, generator=generator) for n in range(40)}
    tensors["layers.7.w"] = tensors["layers.7.w"].sign() * 4.99  # just short of FP4's widest gap
    save_file(tensors | {"ids": torch.ones(2, 2).long()}, "many")
    lines = command("report many --axis row --format e2m1 --format e4m3 --plot figure.svg").splitlines()
    assert "40 tensors" in lines[0]
    assert len(lines) < 15
    assert [line.split()[0] for line in lines[3:5]] == ["e4m3", "e2m1"]
    assert lines[4].split()[2] == "layers.7.w"
    assert "layers.7.w" in Path("figure.svg").read_text()
    chosen = json.loads(command("report many --json --format e4m3 --tensor layers.3 --tensor 1? --tensor layers.5.w"))
    assert set(chosen["tensors"]) == {f"layers.{n}.w" for n in (3, 5, *range(10, 20))}


def test_a_folder_is_measured_as_convert_would_store_it(command):
    weight = torch.randn(200, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    save_folder("model", {"model.layers.0.o_proj.weight": weight, "model.norm.weight": weight[0]})
    rows = results(command("report model --json"), "model.layers.0.o_proj.weight")
    assert {axis for _, _, axis in rows} == {"row"}
    decoded = gq.mx_quant(weight, fmt="fp8_block", square=True).row.dequantize()
    assert_figures(rows["fp8_block", "amax", "row"], weight.double(), decoded)
    command("convert model small --to mxfp4")
    assert table(command("report small --format e4m3"))["e4m3", "rceil"][0] == "exact"


def test_refusals(command, monkeypatch):
    save_file({"x": torch.ones(4, 4), "group_index": torch.tensor([3, 2, 4])}, "groups")
    assert "never decrease" in command.refuses("report groups")
    assert "vector of end rows" in command.refuses("report in --group-index scale")
    assert "--gate needs --activation" in command.refuses("report in --gate right")
    assert "must end in" in command.refuses("report in --plot figure.doc")
    assert "cannot write absent/figure.png" in command.refuses("report in --plot absent/figure.png")
    monkeypatch.setitem(sys.modules, "gatequant.cli.plot", None)
    assert "needs matplotlib" in command.refuses("report in --plot figure.png")


def test_unnamed_groups_apply_only_to_matrices_that_they_cover(command, inputs):
    save_file(inputs | {"short": inputs["x"][:5].clone(), "tall": inputs["x"].repeat(2, 1)}, "several")
    titles = [line for line in command("report several --all").splitlines() if "no activation" in line]
    assert ["groups" in title for title in titles] == [False, False, True]
