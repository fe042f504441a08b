"""`gatequant report`, against figures worked out by hand and with torch."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from cli_helpers import ENDS
from safetensors.torch import save_file

import gatequant as gq
from gatequant.cli import quality


def table(out):
    """(format, rule) -> SNR, saturated and underflow along rows, then down columns."""
    lines = [line.split() for line in out.splitlines()]
    return {tuple(line[:2]): line[2:] for line in lines if line[0] in quality.FORMATS}


def test_counts_on_a_known_block(command):
    # In E2M1 at scale 1, 7 is clipped to 6 and 0.125 vanishes. At scale 2, 7 becomes 8.
    save_file({"v": torch.tensor([[7.0, 0.125, 0.0, 2.0]])}, "known")
    figures = table(command("report known"))
    assert len(figures) == 16
    assert figures["e2m1", "floor"][:3] == ["17.18", "25.000%", "25.000%"]
    assert figures["e2m1", "rceil"][:3] == ["17.18", "0.000%", "25.000%"]
    assert figures["e2m1", "floor"][3:] == ["17.24", "25.000%", "0.000%"]
    assert figures["e4m3", "rceil"] == ["exact", "0.000%", "0.000%"] * 2


@pytest.mark.parametrize(
    ("activation", "gate"), [(None, None), ("silu", "left"), ("gelu_tanh", "right"), ("gelu", "left")]
)
def test_bands_and_groups_give_the_whole_matrix_figures(command, inputs, monkeypatch, activation, gate):
    monkeypatch.setattr(quality, "BAND_ELEMENTS", 1)
    x = inputs["x"]
    figures = table(command("report in" + (f" --activation {activation} --gate {gate}" if activation else "")))
    left, right = x.double().chunk(2, dim=1)
    exact = {None: x.double(), "silu": F.silu(left) * right, "gelu_tanh": F.gelu(right, approximate="tanh") * left}
    exact["gelu"] = F.gelu(left) * right
    for (fmt, rule), cells in figures.items():
        mx = dict(fmt=fmt, scale_rule=rule, group_ends=ENDS)
        pair = gq.glu_mx_quant(x, activation=activation, gate=gate, **mx) if activation else gq.mx_quant(x, **mx)
        for side, snr in zip(pair, cells[::3], strict=True):
            ratio = exact[activation].norm() / (side.dequantize() - exact[activation]).norm()
            assert float(snr) == pytest.approx(20 * ratio.log10().item(), abs=0.006)
        if rule == "rceil":
            assert cells[1::3] == ["0.000%"] * 2


def test_non_finite_blocks_are_counted_apart(command):
    v = torch.ones(40, 40)
    v[35, 1] = torch.nan
    save_file({"v": v}, "nan")
    out = command("report nan")
    assert table(out)["e4m3", "floor"] == ["exact", "0.000%", "0.000%"] * 2
    assert "row: up to 32 elements" in out
    assert "col: up to 8 elements" in out


@pytest.mark.parametrize("v", [torch.zeros(0, 4), torch.zeros(4, 0), torch.zeros(2, 2), torch.full((2, 2), torch.inf)])
def test_no_signal(command, v):
    save_file({"v": v}, "none")
    assert table(command("report none"))["e2m1", "even"][::3] == ["-", "-"]


def test_an_odd_width_leaves_out_fp4(command):
    save_file({"v": torch.ones(2, 3)}, "odd")
    out = command("report odd --plot figure.png")
    assert {fmt for fmt, _ in table(out)} == {"e4m3", "e5m2"}
    assert "even" in out.splitlines()[-1]


def test_takes_every_float_matrix_and_plots_them(command):
    save_file({"a": torch.randn(2, 3, 8), "b": torch.zeros(4, 8).half(), "ids": torch.ones(2, 2).long()}, "many")
    out = command("report many --plot figure.svg")
    assert [line.split()[0] for line in out.splitlines() if not line.startswith(" ")] == ["a", "b"]
    assert "2 tensors" in Path("figure.svg").read_text()


def test_refusals(command, monkeypatch):
    save_file({"x": torch.ones(4, 4), "group_index": torch.tensor([3, 2, 4])}, "groups")
    assert "group_ends" in command.refuses("report groups")
    assert "--gate needs --activation" in command.refuses("report in --gate right")
    assert "must end in" in command.refuses("report in --plot figure.doc")
    assert "cannot write absent/figure.png" in command.refuses("report in --plot absent/figure.png")
    monkeypatch.setitem(sys.modules, "gatequant.cli.plot", None)
    assert "needs matplotlib" in command.refuses("report in --plot figure.png")


def test_unnamed_groups_apply_only_to_matrices_that_they_cover(command, inputs):
    save_file(inputs | {"short": inputs["x"][:5].clone(), "tall": inputs["x"].repeat(2, 1)}, "several")
    titles = [line for line in command("report several").splitlines() if "no activation" in line]
    assert ["groups" in title for title in titles] == [False, False, True]
