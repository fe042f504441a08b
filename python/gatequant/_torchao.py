"""An MxTensor as torchao's MXTensor."""

from typing import Any

import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.utils import hp_data_dims_to_swizzled_scale_dims_mx
from torchao.quantization.quantize_.common import KernelPreference

from gatequant._results import MxTensor

_BLOCK = 32


def _check(side: MxTensor[Any]) -> None:
    if not isinstance(side.data, torch.Tensor):
        raise TypeError(f"data is of type {type(side.data).__name__}, but torchao takes torch tensors")
    if side.fmt == "e1m2":
        raise ValueError('fmt is "e1m2", but torchao has no such format')
    if side.group_ends is not None and (side.axis == "col" or side.layout == "gemm"):
        raise ValueError("group_ends shapes this tensor's scales, but torchao's MXTensor has no groups")
    length = side.shape[side.axis == "row"]
    if length % _BLOCK:
        raise ValueError(f"shape is {side.shape}, but torchao needs whole blocks of {_BLOCK} along the axis")


def _transposed(codes: torch.Tensor, packed: bool) -> torch.Tensor:
    if not packed:
        return codes.t().contiguous()
    columns = torch.stack([codes & 15, codes >> 4], -1).flatten(1).t()
    return (columns[:, 0::2] | columns[:, 1::2] << 4).contiguous()


def convert(side: MxTensor[Any], dtype: torch.dtype | None) -> torch.Tensor:
    _check(side)
    packed = side.fmt == "e2m1"
    lines, length = side.shape if side.axis == "row" else side.shape[::-1]
    codes, scales = side.data.view(torch.uint8), side.scales.view(torch.uint8)

    if side.axis == "col":
        codes = codes.t() if side.layout == "gemm" else _transposed(codes, packed)
    if side.layout == "gemm":
        scales = scales.view(hp_data_dims_to_swizzled_scale_dims_mx(lines, length))
    else:
        by_line = scales if side.axis == "row" else scales.transpose(0, 1)
        scales = by_line.flatten(1)[:, : length // _BLOCK].contiguous()

    result: torch.Tensor = MXTensor(
        qdata=codes.contiguous() if packed else codes.contiguous().view(side.data.dtype),
        scale=scales.view(torch.float8_e8m0fnu),
        elem_dtype=side.data.dtype,
        block_size=_BLOCK,
        orig_dtype=dtype or torch.bfloat16,
        kernel_preference=KernelPreference.AUTO if codes.is_cuda else KernelPreference.EMULATED,
        act_quant_kwargs=None,
        is_swizzled_scales=side.layout == "gemm",
    )
    return result
