"""Each call's default work in PyTorch: eager, with torchao where it has the operation, and compiled."""

import logging
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from cases import Case
from torch import Tensor

Quantizer = Callable[[Tensor], object]

logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)  # importing torchao logs deprecations there


def e4m3_blocks(blocks: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """With byte scales, since Inductor cannot generate code for E8M0 on a CPU."""
    exponents = blocks.abs().amax(dim, keepdim=True).view(torch.int32) >> 23
    scales = (exponents - 8).clamp_min(0)
    factors = ((254 - scales) << 23).view(torch.float32)
    return (blocks * factors).clamp(-448, 448).to(torch.float8_e4m3fn), scales.to(torch.uint8)


def plain_mx(v: Tensor) -> object:
    rows, cols = v.shape
    return e4m3_blocks(v.float().view(rows, -1, 32), 2), e4m3_blocks(v.float().view(-1, 32, cols), 1)


def torchao_mx(v: Tensor) -> object:
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    return [to_mx(side.contiguous(), torch.float8_e4m3fn, 32) for side in (v, v.T)]


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    return F.silu(gate) * up


def mx(v: Tensor, quantize: Quantizer = plain_mx) -> object:
    return quantize(v)


def glu_mx(x: Tensor, quantize: Quantizer = plain_mx) -> object:
    return quantize(swiglu(x))


def backward(grad: Tensor, x: Tensor, quantize: Quantizer = plain_mx) -> object:
    gate, up = x.chunk(2, 1)
    return quantize(torch.cat([torch.ops.aten.silu_backward(grad * up, gate), grad * F.silu(gate)], 1))


def gate_gelu(x: Tensor, scale: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    # As a sigmoid, which compiles to faster code than tanh.
    wide = gate.float()
    gelu = wide * torch.sigmoid(1.5957691 * (wide + 0.044715 * wide**3))
    return (gelu * up * scale).round().clamp(-128, 127).to(torch.int8)


def eager_gate_gelu(x: Tensor, scale: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    return (F.gelu(gate, approximate="tanh") * up * scale).round_().clamp_(-128, 127).to(torch.int8)


def glu_quant(x: Tensor) -> object:
    return quant(swiglu(x))


def quant(v: Tensor) -> object:
    scales = v.float().abs().amax(1, keepdim=True) / 127
    return (v / scales).round().to(torch.int8), scales


def fake(v: Tensor) -> Tensor:
    return dequantize(*e4m3_blocks(v.float().unflatten(1, (-1, 32)), 2), v.dtype)


def dequantize(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (data.float() * (scales.int() << 23).view(torch.float32)).to(dtype)


FORMS: dict[str, Callable[..., object]] = {
    "dual_axis": glu_mx,
    "gate_gelu": gate_gelu,
    "mx": mx,
    "glu_mx": glu_mx,
    "backward": backward,
    "glu_quant": glu_quant,
    "quant": quant,
    "fake": fake,
    "dequantize": dequantize,
}


def peers(case: Case, inputs: list[Tensor]) -> dict[str, Callable[[], object]]:
    """Both sizes must be multiples of 32."""
    form = FORMS[case.call]
    arguments: list[Any] = inputs
    if form is dequantize:
        arguments = [*e4m3_blocks(inputs[0].float().view(case.rows, -1, 32), 2), inputs[0].dtype]
    forms = {"eager": eager_gate_gelu if form is gate_gelu else form, "compiled": torch.compile(form, dynamic=False)}
    if form in (mx, glu_mx, backward) and find_spec("torchao"):
        forms["eager"] = partial(form, quantize=torchao_mx)
    return {name: partial(function, *arguments) for name, function in forms.items()}
