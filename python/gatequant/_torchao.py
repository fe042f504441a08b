"""An MxTensor as one of torchao's tensors."""

from typing import Any

import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.quantization import Float8Tensor
from torchao.quantization.quantize_.common import KernelPreference

from gatequant import _autograd
from gatequant._describe import Description, describe

_BLOCK_OF_FORMAT = {"e4m3": 32, "e5m2": 32, "e2m3": 32, "e3m2": 32, "e2m1": 32, "nvfp4": 16, "fp8_block": 128}


def _check(mx: Any, fmt: str) -> Description:
    if not isinstance(mx.data, torch.Tensor):
        raise TypeError(f"data is of type {type(mx.data).__name__}, but torchao takes torch tensors")
    if fmt not in _BLOCK_OF_FORMAT:
        raise ValueError(f'fmt is "{fmt}", but torchao has no such format')
    if mx.hadamard:
        raise ValueError("hadamard is set, but torchao's tensors cannot undo the transform")
    if fmt == "nvfp4" and (mx.global_scale is None or mx.global_scale.numel() != 1):
        raise ValueError("global_scale must have one entry, since torchao's NVFP4Tensor has one for the matrix")
    options = {"fmt": fmt, "axes": mx.axis, "layout": mx.layout, "square": mx.square}
    side = describe("mx_quant", {"v": torch.empty(mx.shape, device="meta")} | options)
    if mx.group_ends is not None and (mx.axis == "col" or side.swizzled or (mx.square and fmt == "fp8_block")):
        raise ValueError("group_ends shapes this tensor's scales, but torchao's tensors have no groups")
    whole = mx.shape if mx.square and fmt == "fp8_block" else [mx.shape[mx.axis == "row"]]
    if any(length % _BLOCK_OF_FORMAT[fmt] for length in whole):
        raise ValueError(f"shape is {mx.shape}, but torchao needs whole blocks of {_BLOCK_OF_FORMAT[fmt]}")
    for name, wanted in zip(("data", "scales"), side.outputs, strict=False):
        if (dtype := getattr(mx, name).dtype) not in (torch.uint8, getattr(torch, wanted.dtype)):
            raise TypeError(f"{name} has dtype {dtype}, but must be torch.{wanted.dtype}")
    return side


def _unpacked_fp6(packed: torch.Tensor) -> torch.Tensor:
    """torchao keeps each code in a byte of its own."""
    low, middle, high = packed.unflatten(1, (-1, 3)).unbind(-1)
    return torch.stack([low, low >> 6 | middle << 2, middle >> 4 | high << 4, high >> 2], -1).flatten(1) & 63


def _codes_by_line(mx: Any, side: Description, length: int, fp6: bool) -> torch.Tensor:
    """Bytes, with the blocks along the last dimension."""
    codes, packed = mx.data.view(torch.uint8), side.outputs[0].dtype == "float4_e2m1fn_x2"
    codes = _unpacked_fp6(codes) if fp6 else codes
    if mx.axis == "col" and packed and not side.outputs[0].column_major:
        columns = torch.stack([codes & 15, codes >> 4], -1).flatten(1).t()
        codes = columns[:, 0::2] | columns[:, 1::2] << 4
    elif mx.axis == "col":
        codes = codes.t()[:, : length // (2 if packed else 1)]
    by_line: torch.Tensor = codes.contiguous()
    return by_line


def _scales_by_line(mx: Any, side: Description, lines: int, blocks: int) -> torch.Tensor:
    dtype = getattr(torch, side.outputs[1].dtype)
    scales: torch.Tensor = mx.scales.detach() if dtype.itemsize > 1 else mx.scales.view(torch.uint8)
    if side.swizzled:  # torchao gives each tile of 128 by 4 the shape 32 by 16
        return scales.view(-(-lines // 128) * 32, -(-blocks // 4) * 16).view(dtype)
    if mx.axis == "col" and not side.outputs[0].column_major:
        scales = scales.transpose(0, 1)
    return scales.flatten(1)[:, :blocks].contiguous().view(dtype)


def convert(mx: Any, fmt: str, dtype: torch.dtype | None) -> torch.Tensor:
    side, block, dtype = _check(mx, fmt), _BLOCK_OF_FORMAT[fmt], dtype or torch.bfloat16
    lines, length = mx.shape if mx.axis == "row" else mx.shape[::-1]
    fp6 = fmt in ("e2m3", "e3m2")
    codes, scales = _codes_by_line(mx, side, length, fp6), _scales_by_line(mx, side, lines, length // block)
    element = getattr(torch, side.outputs[0].dtype)
    result: torch.Tensor
    if fmt == "nvfp4":
        global_scale = mx.global_scale.detach().reshape(())
        result = NVFP4Tensor(codes, scales, block, dtype, global_scale, is_swizzled_scales=side.swizzled)
    elif fmt == "fp8_block":
        result = Float8Tensor(codes.view(element), scales, [block if mx.square else 1, block], dtype=dtype)
    else:
        result = MXTensor(
            qdata=codes if fmt == "e2m1" else codes.view(element),
            scale=scales,
            elem_dtype=f"fp6_{fmt}" if fp6 else element,
            block_size=block,
            orig_dtype=dtype,
            kernel_preference=KernelPreference.AUTO if codes.is_cuda else KernelPreference.EMULATED,
            act_quant_kwargs=None,
            is_swizzled_scales=side.swizzled,
        )
    tracked = _autograd.tracked((mx.data, mx.scales))
    return _autograd.tie([result], tracked)[0] if tracked else result
