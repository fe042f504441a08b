"""Stand-ins for torch's scaled products on a GPU, which refuse what those refuse and read scales as they do."""

import torch
from torch.nn.functional import ScalingType, SwizzleType

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_REAL_DENSE, _REAL_GROUPED, _REAL_INTEGER = torch.nn.functional.scaled_mm, torch._scaled_grouped_mm, torch._int_mm


def _on_meta(value):
    if isinstance(value, list):
        return [_on_meta(item) for item in value]
    is_tensor = isinstance(value, torch.Tensor)
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta") if is_tensor else value


def _elements(data):
    if data.dtype != torch.float4_e2m1fn_x2:
        return data.float()
    packed = data.view(torch.uint8).long()
    return torch.cat([_E2M1, -_E2M1])[torch.stack([packed & 15, packed >> 4], dim=2).flatten(1)]


def _swizzled(values, scales, block):
    """Scales [lines, K] by the front of `scales`, in cuBLAS's layout. Also returns the rest."""
    row_tiles, col_tiles = -(-len(values) // 128), -(-values.shape[1] // (4 * block))
    tiles = scales[: row_tiles * col_tiles * 512].float().view(row_tiles, col_tiles, 32, 4, 4)
    plain = tiles.permute(0, 3, 2, 1, 4).reshape(row_tiles * 128, col_tiles * 4).repeat_interleave(block, dim=1)
    return values * plain[: len(values), : values.shape[1]], scales[tiles.numel() :]


def _operand(data, scales, scaling, swizzle, generation, is_right):
    assert data.is_contiguous()
    assert data.shape[1] % 16 == 0
    values = _elements(data)
    lines, depth = values.shape
    if isinstance(scaling, list):
        assert (scaling, generation >= 10) == ([ScalingType.BlockWise1x16, ScalingType.TensorWise], True)
        assert swizzle == [SwizzleType.SWIZZLE_32_4_4, SwizzleType.NO_SWIZZLE]
        assert (scales[0].dtype, scales[1].dtype, scales[1].numel()) == (torch.float8_e4m3fn, torch.float32, 1)
        values, rest = _swizzled(values, scales[0].view(-1), 16)
        assert not len(rest)
        return values * scales[1]
    if scaling == ScalingType.BlockWise1x32:
        assert (scales.dtype, swizzle) == (torch.float8_e8m0fnu, SwizzleType.SWIZZLE_32_4_4)
        assert generation == 10 or (generation == 12 and data.dtype == torch.float8_e4m3fn)
        values, rest = _swizzled(values, scales.view(-1), 32)
        assert not len(rest)
        return values
    assert (scales.dtype, swizzle) == (torch.float32, None)
    if scaling == ScalingType.RowWise:
        assert (scales.shape, scales.is_contiguous()) == ((1, lines) if is_right else (lines, 1), True)
        return values * scales.view(-1, 1)
    assert (generation, depth % 128, lines % 4) == (9, 0, 0)
    if scaling == ScalingType.BlockWise1x128:
        assert (scales.shape, scales.T.is_contiguous()) == ((lines, depth // 128), True)
        return values * scales.repeat_interleave(128, dim=1)
    assert (scaling, lines % 128) == (ScalingType.BlockWise128x128, 0)
    assert (scales.shape, scales.T.is_contiguous()) == ((-(-depth // 512) * 4, lines // 128), True)
    return values * scales.T.repeat_interleave(128, dim=0).repeat_interleave(128, dim=1)[:, :depth]


class StrictGpu:
    def __init__(self, generation):
        self.generation, self.calls = generation, 0

    def dense(self, a, b, a_scales, a_scaling, b_scales, b_scaling, a_swizzle=None, b_swizzle=None):
        self.calls += 1
        _REAL_DENSE(*_on_meta([a, b, a_scales, a_scaling, b_scales, b_scaling, a_swizzle, b_swizzle]))
        assert b.shape[1] % 16 == 0
        left = _operand(a, a_scales, a_scaling, a_swizzle, self.generation, False)
        return (left @ _operand(b.T, b_scales, b_scaling, b_swizzle, self.generation, True).T).bfloat16()

    def grouped(self, a, b, a_scales, b_scales, ends, out_dtype):
        self.calls += 1
        assert self.generation == 10
        shape = _REAL_GROUPED(*_on_meta([a, b, a_scales, b_scales, ends]), out_dtype=out_dtype).shape
        result = torch.full(shape, torch.nan, dtype=out_dtype)  # an empty group's part stays unwritten
        a_scales, b_scales = a_scales.flatten(), b_scales.flatten()
        for group, span in enumerate(map(slice, [0, *ends.tolist()], ends.tolist())):
            assert b.ndim == 3 or span.stop % 32 == 0
            left, a_scales = _swizzled(_elements(a[span] if b.ndim == 3 else a[:, span]), a_scales, 32)
            right, b_scales = _swizzled(_elements((b[group] if b.ndim == 3 else b[span]).T), b_scales, 32)
            if span.stop > span.start:
                result[span if b.ndim == 3 else group] = left @ right.T
        return result

    def integer(self, a, b):
        self.calls += 1
        assert (len(a) > 16, a.shape[1] % 8, b.shape[1] % 8) == (True, 0, 0)
        return _REAL_INTEGER(a, b)
