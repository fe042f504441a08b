"""Weights that are quantized once, in a block format."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gatequant as gq
from gatequant._results import Layout
from gatequant.nn import _scaled
from gatequant.nn._glu import GateUp, Glu
from gatequant.nn._ragged import spans
from gatequant.nn._recipes import Options, Recipe
from gatequant.nn._scaled import Mx


def as_integers(tensor: Tensor) -> Tensor:
    """The same bits, which `model.to(dtype)` will leave alone."""
    return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int32)


@torch.library.custom_op("gatequant::ragged_block_linear", mutates_args=())
def _ragged_block_linear(
    x: Tensor, ends: Tensor, parts: list[Tensor], outputs: int, fmt: str, layout: str, square: bool
) -> Tensor:
    """Dequantizes only the experts that have tokens."""
    y = x.new_empty(len(x), outputs)
    for expert, rows in spans(ends):
        weight = _side([part[expert] for part in parts], (outputs, x.shape[1]), fmt, layout, square)
        torch.mm(x[rows], weight.dequantize(x.dtype).T, out=y[rows])
    return y


_ragged_block_linear.register_fake(lambda x, ends, parts, outputs, *_: x.new_empty(x.shape[0], outputs))


def _side(parts: list[Tensor], shape: tuple[int, int], fmt: str, layout: Any, square: bool) -> Mx:
    global_scale = parts[2] if len(parts) == 3 else None
    return gq.MxTensor(parts[0], parts[1], shape, fmt, layout=layout, square=square, global_scale=global_scale)


class BlockWeight(nn.Module):
    """[O, I], or stacked [E, O, I]. Its layout depends on no device, so a model can move and be loaded anywhere."""

    _PARTS = ("codes", "scales", "global_scale")

    def __init__(self, recipe: Recipe, weight: Tensor) -> None:
        super().__init__()
        self.recipe, self.shape = recipe, tuple(weight.shape)
        self.layout: Layout = "gemm" if _scaled.fits(recipe.fmt, self.shape) else "plain"
        self.square = recipe.weights.get("square", False)
        sides: list[Any] = [
            gq.mx_quant(matrix, axes="row", layout=self.layout, **recipe.weight_keywords(matrix)).row
            for matrix in (weight if weight.ndim == 3 else [weight])
        ]
        self.dtypes: dict[str, torch.dtype] = {}
        for name, field in zip(self._PARTS, ("data", "scales", "global_scale"), strict=True):
            if getattr(sides[0], field) is not None:
                self.dtypes[name] = getattr(sides[0], field).dtype
                parts = [as_integers(getattr(side, field)) for side in sides]
                self.register_buffer(name, _stack(parts) if weight.ndim == 3 else parts[0])

    def _parts(self) -> list[Tensor]:
        return [getattr(self, name).view(dtype) for name, dtype in self.dtypes.items()]

    def _dense_side(self) -> Mx:
        return _side(self._parts(), (self.shape[0], self.shape[1]), self.recipe.fmt, self.layout, self.square)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return self._dense_side().dequantize(dtype)

    def _keywords(self, x: Tensor, ends: Tensor | None) -> Options:
        keywords = self.recipe.keywords(self.recipe.inputs, x.device) | {"axes": "row"}
        scaled = _scaled.has_product(self.recipe.fmt, x, self.shape)
        return keywords | {"layout": "gemm", "group_ends": ends} if scaled else keywords

    def operand(self, x: Tensor, ends: Tensor | None = None) -> Any:
        """`x`, as `multiply` takes it."""
        return gq.mx_quant(x, **self._keywords(x, ends)).row if self.recipe.activations else x

    def glu_operand(self, x: GateUp, glu: Glu, ends: Tensor | None = None) -> Any:
        if not self.recipe.activations:
            return glu(x)
        return gq.glu_mx_quant(x, **glu.keywords(), **self._keywords(x[0] if isinstance(x, tuple) else x, ends)).row

    def multiply(self, operand: Mx | Tensor, dtype: torch.dtype, ends: Tensor | None = None) -> Tensor:
        if not isinstance(operand, Tensor) and operand.layout == "gemm":
            if ends is None:
                return _scaled.dense(operand, self._dense_side()).to(dtype)
            codes, scales = self._parts()
            return _scaled.grouped(operand, codes, scales.flatten(1)).to(dtype)
        x = operand.to(dtype) if isinstance(operand, Tensor) else operand.dequantize(dtype)
        if ends is None:
            return F.linear(x, self.dequantize(dtype))
        y: Tensor = _ragged_block_linear(
            x, ends, self._parts(), self.shape[1], self.recipe.fmt, self.layout, self.square
        )
        return y


def _stack(parts: list[Tensor]) -> Tensor:
    """Keeps column-major scales so."""
    return torch.stack(parts) if parts[0].is_contiguous() else torch.stack([part.T for part in parts]).mT
