"""torch's scaled products: which GPUs have one for which format, and how they take gatequant's results."""

from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

import gatequant as gq

Mx: TypeAlias = gq.MxTensor[Tensor]


class Support(NamedTuple):
    dense: tuple[int, ...]
    """The major compute capabilities that have the product."""
    grouped: tuple[int, ...]
    multiple: int
    """What must divide both widths of the weight."""


# Any other case takes an ordinary product of dequantized operands.
PRODUCTS = {
    "e4m3": Support(dense=(10, 12), grouped=(10,), multiple=32),
    "e2m1": Support(dense=(10,), grouped=(), multiple=32),
    "nvfp4": Support(dense=(10, 12), grouped=(), multiple=32),
    "fp8_block": Support(dense=(9,), grouped=(), multiple=128),
    "fp8": Support(dense=(9, 10, 12), grouped=(), multiple=16),
}
_HOPPER_ROWS = 4


def generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0


def fits(fmt: str, shape: tuple[int, ...]) -> bool:
    """Whether some GPU's product takes a weight of this shape."""
    return fmt in PRODUCTS and all(width % PRODUCTS[fmt].multiple == 0 for width in shape[-2:])


def has_product(fmt: str, x: Tensor, *shapes: tuple[int, ...]) -> bool:
    """Whether `x`'s device can multiply it by weights of these shapes."""
    if fmt not in PRODUCTS:
        return False
    generations = PRODUCTS[fmt].grouped if len(shapes[0]) == 3 else PRODUCTS[fmt].dense
    return generation(x.device) in generations and all(fits(fmt, shape) for shape in shapes) and x.numel() > 0


def _lines(side: Mx) -> Tensor:
    """The data with its blocks along the last dimension."""
    return side.data if side.axis == "row" else side.data.T


def dense(a: Mx, b: Mx) -> Tensor:
    """bfloat16 [a's lines, b's lines], summed along the blocks of two sides in the gemm layout."""
    left, right = _lines(a), _lines(b).T
    if a.fmt == "fp8_block":
        return _hopper_blocks(left, right, a.scales, b)
    swizzle: Any = SwizzleType.SWIZZLE_32_4_4
    if a.fmt != "nvfp4":
        blocks = ScalingType.BlockWise1x32
        return F.scaled_mm(left, right, a.scales, blocks, b.scales, blocks, swizzle, swizzle)
    assert a.global_scale is not None
    assert b.global_scale is not None
    # The product takes one global scale for each operand, so those of single rows are applied afterwards.
    a_global, b_global = (s if len(s) == 1 else s.new_ones(1) for s in (a.global_scale, b.global_scale))
    levels = [ScalingType.BlockWise1x16, ScalingType.TensorWise]
    swizzle = [swizzle, SwizzleType.NO_SWIZZLE]
    y = F.scaled_mm(left, right, [a.scales, a_global], levels, [b.scales, b_global], levels, swizzle, swizzle)
    y = y if len(a.global_scale) == 1 else y.mul_(a.global_scale[:, None])
    return y if len(b.global_scale) == 1 else y.mul_(b.global_scale)


def _hopper_blocks(left: Tensor, right: Tensor, left_scales: Tensor, b: Mx) -> Tensor:
    rows = left.shape[0]
    if missing := -rows % _HOPPER_ROWS:
        left = F.pad(left.view(torch.uint8), (0, 0, 0, missing)).view(left.dtype)
        left_scales = F.pad(left_scales.T, (0, missing)).contiguous().T
    lines = ScalingType.BlockWise1x128
    right_scales, blocks = (b.scales.T, ScalingType.BlockWise128x128) if b.square else (b.scales, lines)
    y = F.scaled_mm(left, right, left_scales, lines, right_scales, blocks)
    return y[:rows].clone() if missing else y  # autograd lets no one change a view that a Function made


def by_rows(data: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    """FP8 [M, K] times the transpose of [N, K], each with a scale a row."""
    rows = ScalingType.RowWise
    return F.scaled_mm(data, weight.T, scales, rows, weight_scales[None], rows)


def grouped(a: Mx, weights: Tensor, weight_scales: Tensor) -> Tensor:
    """Each group's rows times the transpose of its weight in [E, N, K], whose scales are [E, any]."""
    return torch._scaled_grouped_mm(a.data, weights.mT, a.scales, weight_scales, a.group_ends, out_dtype=torch.bfloat16)


def grouped_by_tokens(a: Mx, b: Mx) -> Tensor:
    """[E, a's columns, b's columns], summed over each group's rows of two column sides."""
    ends = a.group_ends
    assert ends is not None
    product = torch._scaled_grouped_mm(a.data.T, b.data, a.scales, b.scales, ends, out_dtype=torch.bfloat16)
    # The product skips a group with no rows, and leaves its part unwritten.
    return product.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
