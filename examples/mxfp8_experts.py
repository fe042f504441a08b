"""SwiGLU experts whose forward, input-gradient and weight-gradient products all take MX operands.

`tokens` is bfloat16 [M, D], sorted by expert, and `ends` holds each expert's end row. `w_in` is [E, 2H, D] and
`w_out` is [E, D, H]. Experts may have any number of tokens, or none. For torch's scaled products, D and H
must be multiples of 128, so that each expert's weight scales are whole tiles.
"""

from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

import gatequant as gq

Mx: TypeAlias = gq.MxTensor[Tensor]


def has_scaled_product(operand: Mx) -> bool:
    """torch's grouped MXFP8 product needs a data-centre Blackwell GPU."""
    data = operand.data
    return operand.fmt == "e4m3" and data.is_cuda and torch.cuda.get_device_capability(data.device)[0] == 10


def split_by_expert(matrix: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    return matrix.tensor_split(ends[:-1].tolist())


def project(rows: Mx, weights: Tensor, ends: Tensor) -> Tensor:
    """Each expert's rows of [M, K] times the transpose of its [N, K] weights: blocks lie along K."""
    quantized, _ = gq.mx_quant(weights, fmt=rows.fmt, axes="row", layout="gemm")
    assert quantized is not None
    if has_scaled_product(rows):
        data, scales = quantized.data.view(weights.shape).mT, quantized.scales.view(len(weights), -1)
        return torch._scaled_grouped_mm(rows.data, data, rows.scales, scales, ends, out_dtype=torch.bfloat16)
    pairs = zip(split_by_expert(rows.dequantize(), ends), quantized.dequantize().view(weights.shape), strict=True)
    return torch.cat([part @ weight.T for part, weight in pairs]).bfloat16()


def weight_gradient(grad: Mx, inputs: Mx, ends: Tensor) -> Tensor:
    """For each expert, the transpose of [M, N] times [M, K]: blocks lie along its tokens, padded to 32."""
    if has_scaled_product(grad):
        product = torch._scaled_grouped_mm(
            grad.data.T, inputs.data, grad.scales, inputs.scales, grad.group_ends, out_dtype=torch.bfloat16
        )
        # The product skips an expert with no tokens, and leaves its gradient unwritten.
        return product.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0)
    pairs = zip(split_by_expert(grad.dequantize(), ends), split_by_expert(inputs.dequantize(), ends), strict=True)
    return torch.stack([grad_part.T @ input_part for grad_part, input_part in pairs]).bfloat16()


def sides(pair: gq.MxPair[Tensor]) -> tuple[Mx, Mx]:
    assert pair.row is not None
    assert pair.col is not None
    return pair.row, pair.col


def save(ctx: Any, *values: Any) -> None:
    """save_for_backward, for MxTensors too. Tensors kept on `ctx` itself would escape checkpointing."""
    leaves, ctx.structure = tree_flatten(values)
    ctx.others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))


def saved(ctx: Any) -> Any:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    return tree_unflatten([other if tensor is None else tensor for tensor, other in pairs], ctx.structure)


class MxExperts(torch.autograd.Function):
    """Each matrix is read once: its row side feeds the next product, and its column side a weight gradient."""

    @staticmethod
    def forward(
        ctx: Any, tokens: Tensor, w_in: Tensor, w_out: Tensor, router_weight: Tensor, ends: Tensor, fmt: str
    ) -> Tensor:
        mx: dict[str, Any] = {"fmt": fmt, "group_ends": ends, "layout": "gemm"}
        token_rows, token_cols = sides(gq.mx_quant(tokens, **mx))
        gate_up = project(token_rows, w_in, ends)
        hidden_rows, hidden_cols = sides(gq.glu_mx_quant(gate_up, row_weight=router_weight, **mx))
        save(ctx, gate_up, w_in, w_out, router_weight, token_cols, hidden_cols, mx)
        return project(hidden_rows, w_out, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate_up, w_in, w_out, router_weight, token_cols, hidden_cols, mx = saved(ctx)
        ends = mx["group_ends"]
        grad_rows, grad_cols = sides(gq.mx_quant(grad, **mx))
        hidden_grad = project(grad_rows, w_out.mT, ends)
        gate_up_grad = gq.glu_backward_mx_quant(hidden_grad, gate_up, row_weight=router_weight, **mx)
        gate_up_rows, gate_up_cols = sides(gate_up_grad)
        return (
            project(gate_up_rows, w_in.mT, ends),
            weight_gradient(gate_up_cols, token_cols, ends),
            weight_gradient(grad_cols, hidden_cols, ends),
            gate_up_grad.row_weight_grad,
            None,
            None,
        )


def mx_experts(
    tokens: Tensor, w_in: Tensor, w_out: Tensor, router_weight: Tensor, ends: Tensor, fmt: str = "e4m3"
) -> Tensor:
    result: Tensor = MxExperts.apply(tokens, w_in, w_out, router_weight, ends, fmt)
    return result


def bfloat16_experts(tokens: Tensor, w_in: Tensor, w_out: Tensor, router_weight: Tensor, ends: Tensor) -> Tensor:
    """The same layer in plain PyTorch: bfloat16 operands and results, float32 sums, as on tensor cores."""

    def product(rows: Tensor, weights: Tensor) -> Tensor:
        pairs = zip(split_by_expert(rows.float(), ends), weights.float(), strict=True)
        return torch.cat([part @ weight.T for part, weight in pairs]).bfloat16()

    gate, up = product(tokens, w_in).float().chunk(2, dim=1)
    return product((torch.nn.functional.silu(gate) * up * router_weight[:, None]).bfloat16(), w_out)
