"""Faults that kernels like these are known to have shipped with."""

import numpy as np
import pytest
import torch

import gatequant as gq
from helpers import CALLS, FORMATS, LAYOUTS, assert_same, call, poison, randn, raw, wide


def test_offsets_past_32_bits():
    """Rows 2^25 elements apart in memory that is never touched, so only their pages are real."""
    dense, ends = randn(70, 128, dtype=torch.float16), torch.tensor([66, 70])
    x = torch.from_numpy(np.empty((70, 2**25), np.float16))[:, :128].copy_(dense)
    assert x[66:].storage_offset() > 2**31
    for name in CALLS:
        assert_same(call(name, x, ends), call(name, dense, ends))

    out = torch.from_numpy(np.empty((70, 2**26), np.int8))[:, :64]
    assert_same(call("gate_gelu", x, ends, out=out), call("gate_gelu", dense, ends))


def test_more_rows_than_a_grid_axis_holds():
    tile = randn(64, 4)
    y1, scale1, y2, scale2 = gq.swiglu_mx_quant_with_dual_axis(tile.repeat(2_200_000 // 64, 1))
    for whole, part in zip((y1, scale1, y2, scale2), gq.swiglu_mx_quant_with_dual_axis(tile), strict=True):
        assert torch.equal(raw(whole), raw(part).repeat(2_200_000 // 64))


def test_an_empty_expert_keeps_its_number():
    x = wide(256, 128)
    scales = gq.swiglu_mx_quant_with_dual_axis(x, [128, 128, 256]).mx_scale2
    first, last = (gq.swiglu_mx_quant_with_dual_axis(half).mx_scale2 for half in x.chunk(2))
    assert_same([scales[:2], scales[4:6]], [first, last])
    assert len(scales) == 7
    assert not raw(scales[2:4]).any()
    assert not raw(scales[6]).any()


def test_blocks_restart_at_a_ragged_expert():
    v = torch.ones(100, 1)
    v[44:76] = 4
    scales = gq.mx_quant(v, group_ends=[44, 100], scale_rule="floor").col.scales
    assert raw(scales).tolist() == [119, 119, 121, 119, 0]


def test_a_scale_that_underflows_gives_finite_values():
    v = torch.full((32, 32), 1e-36, dtype=torch.bfloat16)
    v[0, 0] = 2.0**-130
    for side in gq.mx_quant(v):
        assert not raw(side.scales).any()
        torch.testing.assert_close(side.dequantize(), v.float(), rtol=2**-4, atol=0)


def test_scale_bytes_0_and_255():
    data, scales = torch.ones(2, 1).to(torch.float8_e4m3fn), torch.tensor([[0], [255]], dtype=torch.uint8)
    smallest, invalid = gq.MxTensor(data, scales, (2, 1)).dequantize().flatten()
    assert smallest == 2.0**-127
    assert invalid.isnan()


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_amax_keeps_a_nan_or_infinity(fmt, special):
    v = torch.ones(32, 32, dtype=torch.bfloat16).fill_diagonal_(special)
    for side in gq.mx_quant(v, fmt=fmt):
        assert (raw(side.scales) == 255).all()
        assert side.data.float().isnan().all() if fmt in ("e4m3", "e5m2") else not raw(side.data).any()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_padding_is_zeroed(layout):
    v = torch.ones(1, 2)
    row, col = gq.mx_quant(v, layout=layout, out=poison(gq.mx_quant(v, layout=layout)))
    assert [int(raw(t).count_nonzero()) for t in (row.data, row.scales, col.data, col.scales)] == [2, 1, 2, 2]


@pytest.mark.parametrize("cols", [4, 3420])
def test_a_misaligned_second_half(cols):
    gate, up = randn(33, cols), randn(33, cols, seed=1)
    aligned = torch.cat([torch.nn.functional.pad(half, (0, -cols % 64)) for half in (gate, up)], 1)
    ours, wanted = (gq.glu_mx_quant(x) for x in (torch.cat([gate, up], 1), aligned))
    for side, padded in zip(ours, wanted, strict=True):
        assert_same(side.dequantize(), padded.dequantize()[:, :cols])


def test_the_clamp_is_applied():
    data, scales = gq.glu_quant(torch.tensor([[20.0, 20.0]]), limit=10)
    assert float(data * scales) == pytest.approx(10 * float(torch.nn.functional.silu(torch.tensor(10.0))), rel=2**-16)


def test_fp4_ties():
    row = gq.mx_quant(torch.tensor([[0.25, 1.25, 2.5, 5, 6, 0]]), fmt="e2m1").row
    assert row.dequantize().tolist() == [[0, 1, 2, 4, 6, 0]]


def test_float32_is_rounded_once():
    assert gq.mx_quant(torch.tensor([[1.0625001, 448]])).row.dequantize().tolist() == [[1.125, 448]]


def test_a_large_run_repeats():
    x, ends = wide(2048, 2048), torch.tensor([44, 44, 1000, 2048])
    first = gq.glu_mx_quant(x, layout="gemm", group_ends=ends)
    again = gq.glu_mx_quant(x, layout="gemm", group_ends=ends)
    for _ in range(10):
        assert_same(gq.glu_mx_quant(x, layout="gemm", group_ends=ends, out=poison(again)), first)
