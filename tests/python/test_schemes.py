"""NVFP4, block FP8, MXFP6 and their recipes, against outside references."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.utils import from_blocked

import gatequant as gq
import transformer_engine_reference
from helpers import DTYPES, assert_same, randn, raw, wide

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def elements(packed):
    """E2M1 values, in which the sign of zero does not count."""
    codes = torch.stack([packed.view(torch.uint8) & 15, packed.view(torch.uint8) >> 4], -1).flatten(1).long()
    return E2M1[codes & 7] * (1 - 2 * (codes >> 3))


def assert_is_transformer_engines(side, data, scales, amax):
    lines, blocks = scales.shape
    ours = from_blocked(side.scales.flatten(), lines, blocks)
    assert torch.equal(raw(ours), raw(scales))
    assert torch.equal(side.amax, amax)
    scaled = (scales.float() != 0).repeat_interleave(16, 1)  # under a zero scale it writes 6, and we write 0
    assert torch.equal(elements(side.data if side.axis == "row" else side.data.T), elements(data) * scaled)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("square", [False, True])
def test_nvfp4_is_transformer_engines(dtype, square):
    v = (wide(160, 1, torch.float32) * randn(160, 352, dtype=torch.float32)).to(dtype)
    row, col = gq.mx_quant(v, fmt="nvfp4", layout="gemm", square=square)
    wanted = transformer_engine_reference.quantize(v, quant_tile_shape=(16 if square else 1, 16))
    assert_is_transformer_engines(row, *wanted[:2], wanted[4])
    assert_is_transformer_engines(col, *wanted[2:4], wanted[5])


def test_nvfp4_by_row_is_transformer_engines():
    v = wide(48, 96)
    wanted = transformer_engine_reference.quantize(v, row_scaled_nvfp4=True, columnwise=False)
    row = gq.mx_quant(v, fmt="nvfp4", layout="gemm", axes="row", amax="row").row
    assert_is_transformer_engines(row, *wanted[:2], wanted[4])


def test_the_hadamard_transform_is_transformer_engines():
    """On eighths, whose sums are exact in any order."""
    v = (randn(96, 80, dtype=torch.float32) * 8).round().bfloat16() / 8
    col = gq.mx_quant(v, fmt="nvfp4", layout="gemm", hadamard=True).col
    wanted = transformer_engine_reference.quantize(v, with_rht=True)
    assert_is_transformer_engines(col, *wanted[2:4], wanted[5])
    assert (col.dequantize() - v).norm() < 0.12 * v.float().norm()


@pytest.mark.parametrize("axis", ["row", "col"])
@pytest.mark.parametrize(("fmt", "dtype"), [("e2m3", ml_dtypes.float6_e2m3fn), ("e3m2", ml_dtypes.float6_e3m2fn)])
def test_fp6_is_ml_dtypes(fmt, dtype, axis):
    """Every float16 in range, in blocks that each hold the largest value, and so have the scale 1."""
    largest = float(ml_dtypes.finfo(dtype).max)
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    v = np.resize(values[np.abs(values) <= largest], (1280, 32))
    v = np.concatenate(
        [v[:, :16], np.full((1280, 16), largest, np.float16), v[:, 16:], np.full((1280, 16), largest, np.float16)], 1
    )
    v = v if axis == "row" else v.T
    side = getattr(gq.mx_quant(v, fmt=dtype), axis)
    words = (side.data.reshape(len(v), -1, 3).astype(np.uint32) << [0, 8, 16]).sum(-1, dtype=np.int64)
    codes = (words[..., None] >> [0, 6, 12, 18] & 63).reshape(v.shape)
    np.testing.assert_array_equal(codes, v.astype(np.float32).astype(dtype).view(np.uint8))
    np.testing.assert_array_equal(side.dequantize(), v.astype(dtype).astype(np.float32))


def philox(counter, key, rounds):
    """Philox4x32, from its paper."""
    (a, b, c, d), (low, high), mask = counter, key, 2**32 - 1
    for _ in range(rounds):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ low, second & mask, first >> 32 ^ d ^ high, first & mask
        low, high = low + 0x9E3779B9 & mask, high + 0xBB67AE85 & mask
    return a, b, c, d


def test_the_generator_gives_its_published_values():
    assert philox((0, 0, 0, 0), (0, 0), 10) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)


@pytest.mark.parametrize("seed", [0, 7, 2**40 + 1, -1, 2**64 - 3])
def test_stochastic_rounding_follows_the_manual(seed):
    """Between 2 and 3, a value with `k` 256ths rounds up if its random byte is at least 256 - k."""
    k = torch.randint(256, (64, 64), generator=torch.Generator().manual_seed(0))
    v, key = 2 + k / 256, (seed % 2**32, seed % 2**64 >> 32)
    v[::32] = v[:, ::32] = 6
    for number, side in enumerate(gq.mx_quant(v, fmt="mxfp4", rounding="stochastic", seed=seed)):
        words = [[philox((part, row, 0, number << 31), key, 7) for part in range(4)] for row in range(64)]
        random = torch.from_numpy(np.array(words, "<u4").view(np.uint8).reshape(64, 64))
        assert torch.equal(side.dequantize(), torch.where(v == 6, 6, 2.0 + (random + k >= 256)))


def test_block_fp8_is_quant_with_blocks():
    v = wide(70, 300)
    row, wanted = gq.mx_quant(v, fmt="fp8_block").row, gq.quant(v, fmt="e4m3", block=128)
    assert_same([row.data, row.scales], wanted)


def hopper_operand(data, scales, square):
    """The values of a [lines, K] operand, if torch's scaled_mm and DeepGEMM would take it on Hopper.

    Their rules are those of aten/src/ATen/native/cuda/ScaledBlas.cpp and csrc/utils/layout.hpp.
    """
    lines, length = data.shape
    blocks = -(-length // 128)
    assert (data.dtype, scales.dtype, data.stride()) == (torch.float8_e4m3fn, torch.float32, (length, 1))
    if square:
        padded = -(-blocks // 4) * 4  # DeepGEMM has no padding, so it takes these only if there is none
        assert (scales.T.shape, scales.T.stride()) == ((padded, -(-lines // 128)), (1, padded))
        scales = scales.repeat_interleave(128, 0)[:lines]
    else:
        assert (scales.shape, scales.stride()) == ((lines, blocks), (1, lines))
    return data.float() * scales.repeat_interleave(128, 1)[:, :length]


@pytest.mark.parametrize("square", [False, True])
@pytest.mark.parametrize("shape", [(4, 128), (300, 384), (512, 1024)], ids=str)
def test_block_fp8_has_the_layout_of_hoppers_products(shape, square):
    v = wide(*shape)
    row, col = gq.mx_quant(v, fmt="fp8_block", layout="gemm", square=square)
    plain = gq.mx_quant(v, fmt="fp8_block", square=square)
    assert torch.equal(hopper_operand(row.data, row.scales, square), plain.row.dequantize())
    transposed = hopper_operand(col.data.T, col.scales, square).T
    assert torch.equal(transposed[: len(v)], plain.col.dequantize())
    assert not transposed[len(v) :].any()
