"""The products of the "qat" and "train" modes, forward and backward."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_unflatten

import gatequant as gq
from gatequant.nn import _scaled
from gatequant.nn._glu import Glu
from gatequant.nn._ragged import add_bias, group_of_each_row, ragged_linear, ragged_weight_gradient
from gatequant.nn._recipes import Options, Recipe
from gatequant.nn._scaled import Mx


def product_dtype(x: Tensor) -> torch.dtype:
    device = "cpu" if x.is_cpu else x.device.type  # the first is quicker
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else x.dtype


def _is_transposed(weight: Tensor) -> bool:
    return weight.stride(-1) != 1 and weight.stride(-2) == 1


def _fake_weight(recipe: Recipe, weight: Tensor) -> Tensor:
    """In blocks along the last dimension. A transposed view is read as it lies in memory."""
    fills_packs = weight.shape[-2] % 4 == 0  # FP4 and FP6 ask that of the rows in memory
    if _is_transposed(weight) and fills_packs and recipe.weights.get("amax") != "row":
        return gq.fake_quant(weight.mT, axis="col", **recipe.weight_keywords(weight.mT)).mT
    return gq.fake_quant(weight, **recipe.weight_keywords(weight))


def qat_linear(recipe: Recipe, x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None = None) -> Tensor:
    if recipe.activations:
        x = gq.fake_quant(x, **recipe.keywords(recipe.inputs, x.device))
    weight = _fake_weight(recipe, weight)
    if ends is None:
        return F.linear(x, weight, bias)
    dtype = product_dtype(x)
    return add_bias(ragged_linear(x.to(dtype), weight.to(dtype), ends), bias, ends)


@dataclass(frozen=True)
class _Products:
    """How one call of a layer quantizes and multiplies. In its methods, `ends` is None for a dense layer."""

    recipe: Recipe
    dtype: torch.dtype
    scaled: bool

    def keywords(self, options: Options, like: Tensor, ends: Tensor | None, rows: bool, cols: bool) -> Options:
        """The row side feeds the next product, and the column side a weight's gradient."""
        axes = "both" if rows and cols else "col" if cols else "row"
        keywords = self.recipe.keywords(options, like.device, axes)
        if ends is not None and self.recipe.fmt == "nvfp4":
            keywords.setdefault("amax", "group")  # as in TransformerEngine, whose experts are quantized one by one
        layout = "gemm" if self.scaled or keywords.get("hadamard") else "plain"
        return {"axes": axes, "layout": layout, "group_ends": ends, **keywords}

    def linear(self, rows: Any, weight: Tensor, ends: Tensor | None) -> Tensor:
        """`rows` times the transpose of `weight`, which is quantized anew, so that no copy of it outlives a pass."""
        if not self.scaled:
            x, weight = rows.dequantize(self.dtype), _fake_weight(self.recipe, weight).to(self.dtype)
            y: Tensor = x @ weight.T if ends is None else ragged_linear(x, weight, ends)
            return y
        keywords = self.recipe.weight_keywords(weight)
        if ends is None and _is_transposed(weight):
            side: Any = gq.mx_quant(weight.T, axes="col", layout="gemm", **keywords).col
        else:
            side = gq.mx_quant(weight, axes="row", layout="gemm", **keywords).row
        if ends is None:
            return _scaled.dense(rows, side).to(self.dtype)
        count, outputs, _ = weight.shape
        scales = side.scales[: count * (outputs + -outputs % 128)]  # each expert's are whole tiles
        return _scaled.grouped(rows, side.data.view(weight.shape), scales.view(count, -1)).to(self.dtype)

    def weight_gradient(self, grad: Any, inputs: Mx, ends: Tensor | None) -> Tensor:
        if self.scaled:
            return _scaled.dense(grad, inputs) if ends is None else _scaled.grouped_by_tokens(grad, inputs)
        left, right = grad.dequantize(self.dtype), inputs.dequantize(self.dtype)
        result: Tensor = left.T @ right if ends is None else ragged_weight_gradient(left, right, ends)
        return result


def _save(ctx: Any, *values: Any) -> None:
    """save_for_backward, for MxTensors too. Tensors kept on `ctx` itself would escape checkpointing."""
    leaves, ctx.structure = tree_flatten(values)
    ctx.others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))


def _saved(ctx: Any) -> Any:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    return tree_unflatten([other if tensor is None else tensor for tensor, other in pairs], ctx.structure)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, products: _Products, learns: bool) -> Tensor:
        rows, cols = gq.mx_quant(x, **products.keywords(products.recipe.inputs, x, None, True, learns))
        ctx.products = products
        _save(ctx, cols, weight)
        return products.linear(rows, weight, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x_cols, weight), products, (for_x, for_weight, *_) = _saved(ctx), ctx.products, ctx.needs_input_grad
        rows, cols = gq.mx_quant(grad, **products.keywords(products.recipe.gradients, grad, None, for_x, for_weight))
        x_grad = products.linear(rows, weight.T, None) if for_x else None
        return x_grad, products.weight_gradient(cols, x_cols, None) if for_weight else None, None, None


def _joined(first: Tensor, second: Tensor | None) -> Tensor:
    return first if second is None else torch.cat([first, second])


class _FeedForward(torch.autograd.Function):
    """The activation and its derivative go straight to quantized operands, on both axes from one read."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w_first: Tensor,
        w_second: Tensor | None,
        bias: Tensor | None,
        w_down: Tensor,
        shares: Tensor | None,
        ends: Tensor | None,
        products: _Products,
        glu: Glu,
        learns: tuple[bool, bool],
    ) -> Tensor:
        options = products.recipe.inputs
        x_rows, x_cols = gq.mx_quant(x, **products.keywords(options, x, ends, True, learns[0]))
        gate_up = add_bias(products.linear(x_rows, _joined(w_first, w_second), ends), bias, ends)
        keywords = products.keywords(options, x, ends, True, learns[1])
        hidden_rows, hidden_cols = gq.glu_mx_quant(gate_up, row_weight=shares, **glu.keywords(), **keywords)
        ctx.products, ctx.glu = products, glu
        _save(ctx, x_cols, gate_up, hidden_cols, w_first, w_second, w_down, shares, ends)
        return products.linear(hidden_rows, w_down, ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_cols, gate_up, hidden_cols, w_first, w_second, w_down, shares, ends = _saved(ctx)
        for_x, _, _, for_bias, *_ = ctx.needs_input_grad
        products, options = ctx.products, ctx.products.recipe.gradients
        grads: list[Tensor | None] = [None] * 10

        rows, cols = gq.mx_quant(grad, **products.keywords(options, grad, ends, True, hidden_cols is not None))
        if hidden_cols is not None:
            grads[4] = products.weight_gradient(cols, hidden_cols, ends)
        hidden_grad = products.linear(rows, w_down.mT, ends)
        keywords = products.keywords(options, grad, ends, for_x or for_bias, x_cols is not None)
        pair: Any = gq.glu_backward_mx_quant(hidden_grad, gate_up, row_weight=shares, **ctx.glu.keywords(), **keywords)
        grads[5] = pair.row_weight_grad
        if for_x:
            grads[0] = products.linear(pair.row, _joined(w_first, w_second).mT, ends)
        if x_cols is not None:
            joined = products.weight_gradient(pair.col, x_cols, ends)
            grads[1], grads[2] = (joined, None) if w_second is None else joined.chunk(2)
        if for_bias:
            grads[3] = _sum_rows(pair.row.dequantize(), ends)
        return tuple(grads)


def _sum_rows(matrix: Tensor, ends: Tensor | None) -> Tensor:
    if ends is None:
        return matrix.sum(0)
    return matrix.new_zeros(len(ends), matrix.shape[1]).index_add_(0, group_of_each_row(ends, matrix.shape[0]), matrix)


def _learns(*weights: Tensor) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)


def train_linear(recipe: Recipe, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x` is a matrix."""
    products = _Products(recipe, product_dtype(x), _scaled.has_product(recipe.fmt, x, weight.shape))
    y: Tensor = _Linear.apply(x, weight, products, _learns(weight))
    return y if bias is None else y + bias.to(y.dtype)


def train_feed_forward(
    recipe: Recipe,
    glu: Glu,
    x: Tensor,
    first: list[Tensor],
    bias: Tensor | None,
    down: Tensor,
    shares: Tensor | None = None,
    ends: Tensor | None = None,
) -> Tensor:
    """All but the last bias. `first` holds the gate's and up's weights, joined or apart."""
    products = _Products(recipe, product_dtype(x), _scaled.has_product(recipe.fmt, x, first[0].shape, down.shape))
    second, learns = first[1] if len(first) == 2 else None, (_learns(*first), _learns(down))
    y: Tensor = _FeedForward.apply(x, first[0], second, bias, down, shares, ends, products, glu, learns)
    return y
