"""Whole results against torchao's, and conversion to its tensor."""

from itertools import pairwise

import pytest
import torch
from torchao.prototype.moe_training.kernels.mxfp8.quant import (
    torch_to_blocked_2d_K_groups,
    torch_to_blocked_2d_M_groups,
)
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor, to_mx
from torchao.prototype.mx_formats.utils import to_blocked

import exact
import gatequant as gq
from helpers import LAYOUTS, SCALE_RULES, assert_same, every_value, randn, raw, to_numpy, wide

each_element_type = pytest.mark.parametrize(
    "element", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2], ids=str
)
each_grouping = pytest.mark.parametrize("ends", [[300], [128, 128, 300], [0, 1, 45, 290, 300, 300], [44, 200]], ids=str)


def as_bytes(tensor):
    return tensor.view(torch.uint8)


@each_element_type
@pytest.mark.parametrize("rule", SCALE_RULES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_to_mx(element, rule, dtype):
    v, mode = wide(192, 448, dtype), ScaleCalculationMode(rule)
    row, _ = gq.mx_quant(v, fmt=element, scale_rule=rule)
    assert_same((row.scales, row.data), to_mx(v, element, 32, mode))

    scales, data = to_mx(v.t().contiguous(), element, 32, mode)
    assert_same(gq.mx_quant(v, fmt=element, scale_rule=rule).col.scales.t(), scales)
    assert_same(gq.mx_quant(v, fmt=element, scale_rule=rule, layout="gemm").col.data.t(), data)


@pytest.mark.parametrize("element", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize(("scale_alg", "mode"), [(0, ScaleCalculationMode.FLOOR), (1, ScaleCalculationMode.RCEIL)])
def test_dual_axis_is_to_mx_of_swiglu(element, scale_alg, mode):
    x = randn(128, 2 * 320)
    low, high = ((exact.glu(x) * (1 + error)).bfloat16() for error in (-(2.0**-16), 2.0**-16))
    x[:, 320:][low != high] = 0  # the few values that the activation's error could round either way
    v = exact.glu(x).bfloat16()
    y1, scale1, y2, scale2 = gq.swiglu_mx_quant_with_dual_axis(x, dst_type=element, scale_alg=scale_alg)
    assert_same((scale1.flatten(1), y1), to_mx(v, element, 32, mode))
    assert_same((scale2.transpose(0, 1).flatten(1), y2.t()), to_mx(v.t().contiguous(), element, 32, mode))


@each_element_type
@pytest.mark.parametrize("rule", SCALE_RULES)
def test_every_finite_bfloat16_as_amax(element, rule):
    amax = every_value(torch.bfloat16)
    amax = amax[amax.isfinite(), None]
    v = torch.nn.functional.pad(torch.cat([amax, amax / -3], 1), (0, 30))
    scales, data = to_mx(v, element, 32, ScaleCalculationMode(rule))
    row = gq.mx_quant(v, fmt=element, scale_rule=rule, axes="row").row
    assert_same(row.scales, scales)
    divided = as_bytes(scales).flatten() > 0  # under byte 0, torchao does not divide by 2^-127
    assert_same(as_bytes(row.data)[divided], as_bytes(data)[divided])


@pytest.mark.parametrize("shape", [(1, 32), (128, 128), (200, 96), (131, 2880), (300, 70)], ids=str)
def test_to_blocked(shape):
    v = wide(*shape)
    plain, gemm = gq.mx_quant(v), gq.mx_quant(v, layout="gemm")
    assert torch.equal(raw(gemm.row.scales), to_blocked(as_bytes(plain.row.scales)))
    assert torch.equal(raw(gemm.col.scales), to_blocked(as_bytes(plain.col.scales).t()))
    assert_same(gemm.row.data, plain.row.data)


@each_grouping
def test_row_side_groups(ends):
    v, ends = wide(300, 384), torch.tensor(ends)
    wanted, _ = torch_to_blocked_2d_M_groups(as_bytes(gq.mx_quant(v).row.scales), ends)
    assert_same(gq.mx_quant(v, layout="gemm", group_ends=ends, allow_unused_rows=True).row.scales, wanted)


@each_grouping
@pytest.mark.parametrize("cols", [128, 200])
def test_column_side_groups(ends, cols):
    v = wide(300, cols)
    col = gq.mx_quant(v, layout="gemm", group_ends=ends, allow_unused_rows=True).col

    groups = [torch.nn.functional.pad(v[a:b], (0, 0, 0, (a - b) % 32)) for a, b in pairwise([0, *ends])]
    padded_ends = torch.tensor([len(group) for group in groups]).cumsum(0)
    padded = torch.nn.functional.pad(torch.cat(groups), (0, 0, 0, len(col.data) - int(padded_ends[-1])))
    scales, data = to_mx(padded.t().contiguous(), torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
    blocked, _ = torch_to_blocked_2d_K_groups(as_bytes(scales), padded_ends // 32)

    assert_same(col, (data.t(), blocked, padded_ends.int()))
    assert col.data.t().is_contiguous()


@each_element_type
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(64, 128), (96, 160)], ids=str)
def test_conversion(element, layout, shape):
    v = wide(*shape)
    row, col = gq.mx_quant(v, fmt=element, layout=layout)
    for side, matrix in ((row, v), (col, v.t().contiguous())):
        ours = side.to_torchao()
        theirs = MXTensor.to_mx(matrix, element, 32, ScaleCalculationMode.RCEIL, is_swizzled_scales=layout == "gemm")
        assert (ours.shape, ours.dtype, ours.elem_dtype) == (theirs.shape, theirs.dtype, theirs.elem_dtype)
        assert_same((ours.qdata, ours.scale), (theirs.qdata, theirs.scale))
        values = side.dequantize()
        assert torch.equal(ours.dequantize(torch.float32), values if side is row else values.t())


@pytest.mark.parametrize(("layout", "axis"), [("plain", "row"), ("paired", "row"), ("gemm", "row"), ("gemm", "col")])
@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
def test_conversion_shares_memory(fmt, layout, axis):
    side = getattr(gq.mx_quant(randn(96, 128), fmt=fmt, layout=layout), axis)
    converted = side.to_torchao()
    assert (converted.qdata.data_ptr(), converted.scale.data_ptr()) == (side.data.data_ptr(), side.scales.data_ptr())


def test_converted_tensors_multiply():
    x, weight = gq.mx_quant(randn(40, 64)).row, gq.mx_quant(randn(96, 64, seed=1)).row
    product = torch.mm(x.to_torchao(torch.float32), weight.to_torchao(torch.float32).t())
    torch.testing.assert_close(product, x.dequantize() @ weight.dequantize().t())


def test_conversion_refuses_what_torchao_cannot_hold():
    v = randn(64, 64)
    for side, error, named in [
        (gq.mx_quant(v, fmt="e1m2").row, ValueError, "fmt"),
        (gq.mx_quant(v[:, :40]).row, ValueError, "shape"),
        (gq.mx_quant(v[:40]).col, ValueError, "shape"),
        (gq.mx_quant(v, group_ends=[5, 64]).col, ValueError, "group_ends"),
        (gq.mx_quant(v, group_ends=[5, 64], layout="gemm").row, ValueError, "group_ends"),
        (gq.mx_quant(to_numpy(v)).row, TypeError, "data"),
    ]:
        with pytest.raises(error, match=named):
            side.to_torchao()


@pytest.mark.parametrize("fmt", ["e4m3", "e5m2", "e2m1"])
def test_wrapped_bytes_convert(fmt):
    for side in gq.mx_quant(wide(64, 128), fmt=fmt):
        data, scales = side.data.view(torch.uint8), side.scales.view(torch.uint8)
        converted = gq.MxTensor(data, scales, side.shape, side.data.dtype, side.axis).to_torchao(torch.float32)
        assert torch.equal(converted.dequantize(), side.dequantize() if side.axis == "row" else side.dequantize().T)


def test_a_gradient_does_not_vanish_into_torchao():
    converted = gq.mx_quant(wide(64, 128).requires_grad_()).row.to_torchao()
    with pytest.raises(RuntimeError, match="fake_quant"):
        converted.backward(wide(64, 128))


@pytest.mark.parametrize("square", [False, True])
@pytest.mark.parametrize(
    ("fmt", "layout"),
    [
        ("e2m3", "plain"),
        ("e3m2", "plain"),
        *((fmt, layout) for fmt in ("nvfp4", "fp8_block") for layout in ("plain", "gemm")),
    ],
)
def test_the_other_formats_convert(fmt, layout, square):
    """torchao multiplies NVFP4's two scales first, which can change the last bit."""
    for side in gq.mx_quant(wide(256, 384), fmt=fmt, layout=layout, square=square):
        wanted = side.dequantize() if side.axis == "row" else side.dequantize().T
        converted = side.to_torchao(torch.float32).dequantize(torch.float32)
        torch.testing.assert_close(converted, wanted, rtol=2**-22 if fmt == "nvfp4" else 0, atol=0)


def test_nvfp4_that_torchao_cannot_hold():
    v = wide(48, 64)
    assert gq.mx_quant(v, fmt="nvfp4", layout="gemm").col.to_torchao().shape == (64, 48)
    with pytest.raises(ValueError, match="hadamard"):
        gq.mx_quant(v, fmt="nvfp4", layout="gemm", hadamard=True).col.to_torchao()
    with pytest.raises(ValueError, match="global_scale must have one entry"):
        gq.mx_quant(v, fmt="nvfp4", axes="row", amax="row").row.to_torchao()
