"""Per-row and per-block float32 scales."""

import pytest
import torch

import exact
import gatequant as gq
from helpers import DTYPES, assert_same, randn

each_format = pytest.mark.parametrize(("fmt", "largest"), [(torch.int8, 127), (torch.float8_e4m3fn, 448)], ids=str)


def passing_through(up):
    """An input whose SwiGLU is exactly 64 * up."""
    return torch.cat([torch.full_like(up, 64), up], 1)


@each_format
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block", [None, 128])
@pytest.mark.parametrize("cols", [1, 128, 300])
@pytest.mark.parametrize("smoothed", [False, True])
def test_equals_torch(fmt, largest, dtype, block, cols, smoothed):
    up, smooth = randn(37, cols, dtype=dtype), torch.linspace(0.1, 3, cols) if smoothed else None
    data, scales = gq.glu_quant(passing_through(up), fmt=fmt, block=block, smooth=smooth)

    runs = (64 * up.float() * (smooth if smoothed else 1)).split(block or cols, 1)
    wanted_scales = [(run.abs().amax(1, keepdim=True).double() / largest).float() for run in runs]
    scaled = torch.cat([run / scale for run, scale in zip(runs, wanted_scales, strict=True)], 1)
    assert_same(gq.quant(64 * up, fmt=fmt, block=block, smooth=smooth), (data, scales))
    assert torch.equal(scales, torch.cat(wanted_scales, 1))
    assert data.dtype == fmt
    assert torch.equal(data.float(), (scaled.round() if fmt == torch.int8 else scaled).to(fmt).float())


@each_format
def test_zero_and_non_finite_blocks(fmt, largest):
    up = torch.ones(3, 256)
    up[0, :128], up[1, 5], up[2, 200] = 0, torch.nan, torch.inf
    data, scales = gq.glu_quant(passing_through(up), fmt=fmt, block=128)
    usual = 64 / largest
    wanted = torch.tensor([[0, usual], [torch.nan, usual], [usual, torch.nan]])
    torch.testing.assert_close(scales, wanted, rtol=0, atol=0, equal_nan=True)
    assert data[0].float().tolist() == [0] * 128 + [largest] * 128


def test_takes_every_glu_option():
    x = randn(50, 400, dtype=torch.float32)
    options = dict(gate="right", alpha=1.5, limit=3.0, up_bias=-1.0, row_weight=torch.linspace(0.1, 1, 50))
    data, scales = gq.glu_quant(x, **options)
    assert ((data * scales - exact.glu(x, **options)).abs() <= scales * 0.505).all()
