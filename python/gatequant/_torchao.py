"""An MxTensor as torchao's MXTensor."""

from typing import Any

import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.utils import hp_data_dims_to_swizzled_scale_dims_mx
from torchao.quantization.quantize_.common import KernelPreference

from gatequant import _autograd
from gatequant._describe import describe

_BLOCK = 32


def _transposed(codes: torch.Tensor, packed: bool) -> torch.Tensor:
    if not packed:
        return codes.t().contiguous()
    columns = torch.stack([codes & 15, codes >> 4], -1).flatten(1).t()
    return (columns[:, 0::2] | columns[:, 1::2] << 4).contiguous()


def convert(mx: Any, shape: tuple[int, int], fmt: str, dtype: torch.dtype | None) -> torch.Tensor:
    data, scales, axis = mx.data, mx.scales, mx.axis
    if not isinstance(data, torch.Tensor):
        raise TypeError(f"data is of type {type(data).__name__}, but torchao takes torch tensors")
    if fmt == "e1m2":
        raise ValueError('fmt is "e1m2", but torchao has no such format')
    side = describe("mx_quant", {"v": torch.empty(shape, device="meta"), "fmt": fmt, "axes": axis, "layout": mx.layout})
    if mx.group_ends is not None and (axis == "col" or side.swizzled):
        raise ValueError("group_ends shapes this tensor's scales, but torchao's MXTensor has no groups")
    lines, length = shape if axis == "row" else shape[::-1]
    if length % _BLOCK:
        raise ValueError(f"shape is {shape}, but torchao needs whole blocks of {_BLOCK} along the axis")
    for name, array, wanted in zip(("data", "scales"), (data, scales), side.outputs, strict=True):
        if array.dtype not in (torch.uint8, getattr(torch, wanted.dtype)):
            raise TypeError(f"{name} has dtype {array.dtype}, but must be torch.{wanted.dtype} or torch.uint8")

    tracked = _autograd.tracked((data, scales))
    element, packed = getattr(torch, side.outputs[0].dtype), fmt == "e2m1"
    codes, scales = data.view(torch.uint8), scales.view(torch.uint8)
    if axis == "col":
        codes = codes.t() if side.outputs[0].column_major else _transposed(codes, packed)
    if side.swizzled:
        scales = scales.view(hp_data_dims_to_swizzled_scale_dims_mx(lines, length))
    else:
        by_line = scales if axis == "row" else scales.transpose(0, 1)
        scales = by_line.flatten(1)[:, : length // _BLOCK].contiguous()

    result: torch.Tensor = MXTensor(
        qdata=codes.contiguous() if packed else codes.contiguous().view(element),
        scale=scales.view(torch.float8_e8m0fnu),
        elem_dtype=element,
        block_size=_BLOCK,
        orig_dtype=dtype or torch.bfloat16,
        kernel_preference=KernelPreference.AUTO if codes.is_cuda else KernelPreference.EMULATED,
        act_quant_kwargs=None,
        is_swizzled_scales=side.swizzled,
    )
    return _autograd.tie([result], tracked)[0] if tracked else result
