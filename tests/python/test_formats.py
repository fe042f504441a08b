"""Every code and every 16-bit value, against ml_dtypes, en_dtypes and gfloat."""

import en_dtypes
import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats

import gatequant as gq
from helpers import FORMATS

ELEMENT_TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e1m2": en_dtypes.float4_e1m2,
}
LARGEST = {"e4m3": 448, "e5m2": 57344, "e2m1": 6, "e1m2": 1.75}
VALUE_TYPES = [ml_dtypes.bfloat16, np.float16, np.float32]
E1M2 = gfloat.FormatInfo(
    "e1m2",
    k=4,
    precision=3,
    bias=1,
    has_nz=True,
    domain=gfloat.Domain.Finite,
    num_high_nans=0,
    has_subnormals=True,
    is_signed=True,
    is_twos_complement=False,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, on overflow and NaN


def values_of(dtype):
    """All 16-bit values. For float32, all of bfloat16's and float16's, and each one's two neighbours."""
    if dtype is not np.float32:
        return np.arange(2**16, dtype=np.uint16).view(dtype)
    bits = np.concatenate([values_of(t).astype(np.float32) for t in VALUE_TYPES[:2]]).view(np.uint32)
    return np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)


def encode(fmt, dtype, exponent, axis, rounding="rint"):
    """Each value that fits under the scale 2^exponent: its size in units of that scale, and its code."""
    pin = LARGEST[fmt] * 2.0**exponent
    values = values_of(dtype)
    values = values[np.abs(values.astype(np.float64)) < 2.0 ** np.ceil(np.log2(pin))]
    blocks = np.full((-(-len(values) // 62) * 2, 32), pin, dtype)
    blocks[:, 1:] = np.resize(values, (len(blocks), 31))
    result = gq.mx_quant(blocks if axis == "row" else blocks.T, fmt=fmt, scale_rule="floor", rounding=rounding)
    side = getattr(result, axis)
    assert (side.scales.view(np.uint8) == 127 + exponent).all()
    codes = side.data.view(np.uint8)
    if LARGEST[fmt] < 7:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(side.shape)
    return blocks.astype(np.float64) / 2.0**exponent, codes if axis == "row" else codes.T


def exponents(dtype):
    return [0, -13] if dtype is np.float16 else [0, -127, -120, 100]


@pytest.mark.parametrize("axis", ["row", "col"])
@pytest.mark.parametrize("dtype", VALUE_TYPES)
@pytest.mark.parametrize("fmt", FORMATS)
def test_rint(fmt, dtype, axis):
    for exponent in exponents(dtype):
        scaled, codes = encode(fmt, dtype, exponent, axis)
        wanted = scaled.clip(-LARGEST[fmt], LARGEST[fmt]).astype(np.float32).astype(ELEMENT_TYPES[fmt])
        np.testing.assert_array_equal(codes, wanted.view(np.uint8))


@pytest.mark.parametrize("axis", ["row", "col"])
@pytest.mark.parametrize("dtype", VALUE_TYPES)
@pytest.mark.parametrize(
    ("fmt", "info"), [("e2m1", formats.format_info_ocp_e2m1), ("e1m2", E1M2)], ids=["e2m1", "e1m2"]
)
@pytest.mark.parametrize(
    ("rounding", "mode"), [("floor", gfloat.RoundMode.TowardNegative), ("round", gfloat.RoundMode.TiesToAway)]
)
def test_other_roundings(rounding, mode, fmt, info, dtype, axis):
    for exponent in exponents(dtype):
        scaled, codes = encode(fmt, dtype, exponent, axis, rounding)
        wanted = np.copysign(gfloat.round_ndarray(info, scaled, mode, sat=True), scaled)
        np.testing.assert_array_equal(codes, wanted.astype(np.float32).astype(ELEMENT_TYPES[fmt]).view(np.uint8))


@pytest.mark.parametrize("dtype", VALUE_TYPES)
@pytest.mark.parametrize("fmt", FORMATS)
def test_dequantize_every_code_under_every_scale(fmt, dtype):
    data = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    codes = data if LARGEST[fmt] > 7 else np.stack([data & 15, data >> 4], -1).reshape(256, 512)
    scales = np.repeat(data.T[:, :1], codes.shape[1] // 32, 1).view(ml_dtypes.float8_e8m0fnu)
    exact = codes.view(ELEMENT_TYPES[fmt]).astype(np.float64) * scales[:, :1].astype(np.float64)
    largest = float(ml_dtypes.finfo(dtype).max)
    wanted = np.where(np.isfinite(exact), exact.clip(-largest, largest), exact).astype(dtype)
    result = gq.MxTensor(data, scales, codes.shape, fmt).dequantize(dtype)
    assert result.dtype == dtype
    np.testing.assert_array_equal(result.astype(np.float32), wanted.astype(np.float32))
    numbers = ~np.isnan(wanted)
    np.testing.assert_array_equal(np.signbit(result)[numbers], np.signbit(wanted)[numbers])


@pytest.mark.parametrize("dtype", VALUE_TYPES)
def test_the_largest_value_stays_finite(dtype):
    largest = np.full((1, 2), ml_dtypes.finfo(dtype).max, dtype)
    np.testing.assert_array_equal(gq.mx_quant(largest).row.dequantize(dtype), largest)
