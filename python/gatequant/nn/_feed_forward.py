"""Gated feed-forward layers."""

from typing import Any

import torch
from torch import Tensor, nn

from gatequant._operators import Activation
from gatequant.nn._glu import Glu, checked_glu
from gatequant.nn._linear import Linear, ServedLinear, as_rows, served_result, shaped_like
from gatequant.nn._mixing import Converted
from gatequant.nn._probe import Formula
from gatequant.nn._recipes import ROW_FORMATS
from gatequant.nn._training import product_dtype, train_feed_forward


def _serve_feed_forward(x: Tensor, glu: Glu, first: list[ServedLinear], down: ServedLinear) -> Tensor:
    w_first, w_down, dtype = first[0].served, down.served, product_dtype(x)
    operand = w_first.operand(x)
    gate_up: Any = w_first.multiply(operand, dtype)
    if len(first) == 1:
        gate_up = first[0].finish(gate_up)
    elif first[0].part is None:
        gate_up = first[0].finish(gate_up), first[1].finish(first[1].served.multiply(operand, dtype))
    elif first[0]._parameters["bias"] is not None:
        gate_up = first[0].finish(gate_up), first[1].finish(gate_up)
    return down.finish(w_down.multiply(w_down.glu_operand(gate_up, glu), dtype))


class FusedFeedForward(Converted):
    """Runs a gated layer of known formula through the fused calls.

    Whenever that would skip something, such as an adapter or a hook on one of its layers, the module's own
    forward method runs instead, and calls those layers one by one.
    """

    fused_formula: Formula

    def _fusable_layers(self) -> list[Any] | None:
        """Runs for each token that is decoded, so it reads dicts: a module's attribute lookup is slow."""
        formula, children = self.__dict__.get("fused_formula"), self._modules  # a slice of a Sequential has none
        if formula is None or (self.training and not formula.holds_in_training) or len(children) != len(formula.parts):
            return None
        child: Any
        for name, child in children.items():
            kind = type(child)
            if formula.parts.get(name) is not (nn.Linear if kind is ServedLinear or kind is Linear else kind):
                return None
            if child is not None and (
                child._forward_hooks
                or child._forward_pre_hooks
                or child._backward_hooks
                or child._backward_pre_hooks
                or "forward" in child.__dict__
            ):
                return None
        layers: list[Any] = [children[name] for name in (*formula.first, formula.down)]
        gate, up, down = layers[0], layers[-2], layers[-1]
        recipe = gate.__dict__.get("recipe")
        if recipe is None or up.__dict__.get("recipe") is not recipe or down.__dict__.get("recipe") is not recipe:
            return None
        if recipe.mode == "qat" or (gate._parameters["bias"] is None) != (up._parameters["bias"] is None):
            return None
        # In float16, T5 keeps its last layer in float32, since its results would overflow.
        if recipe.mode == "train":
            return layers if up.weight.dtype == down.weight.dtype else None
        # Layers that were behind adapters when they were served have their own smoothing.
        if recipe.fmt in ROW_FORMATS and gate is not up and gate.part is None:
            return None
        return layers if up._buffers["like_weight"].dtype == down._buffers["like_weight"].dtype else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or (layers := self._fusable_layers()) is None:
            return super().forward(*args, **kwargs)
        x, glu, (*first, down) = args[0], self.fused_formula.glu, layers
        if down.recipe.mode == "serve":
            return served_result(shaped_like(x, _serve_feed_forward(as_rows(x.detach()), glu, first, down)), x)
        bias = None if first[0].bias is None else torch.cat([layer.bias for layer in first])
        y = train_feed_forward(down.recipe, glu, as_rows(x), [layer.weight for layer in first], bias, down.weight)
        return shaped_like(x, y if down.bias is None else y + down.bias.to(y.dtype))


class _PlainFeedForward(nn.Module):
    fused_formula: Formula
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(self.fused_formula.glu((self.gate_proj(x), self.up_proj(x))))


class FeedForward(FusedFeedForward, _PlainFeedForward):
    """down_proj(activation(gate_proj(x)) * up_proj(x)). Its keywords are `convert`'s and `glu_mx_quant`'s."""

    def __init__(
        self,
        features: int,
        hidden: int,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation = "silu",
        alpha: float = 1.0,
        limit: float | None = None,
        up_bias: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__()
        glu = checked_glu(activation, alpha, limit, up_bias)
        names = ("gate_proj", "up_proj", "down_proj")
        self.fused_formula = Formula(names[:2], names[2], glu, dict.fromkeys(names, nn.Linear))
        shapes = (features, hidden), (features, hidden), (hidden, features)
        gate, up, down = (Linear(*shape, bias, device, dtype, **options) for shape in shapes)
        up.recipe = down.recipe = gate.recipe
        self.gate_proj, self.up_proj, self.down_proj = gate, up, down
