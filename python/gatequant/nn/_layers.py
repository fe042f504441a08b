"""The layers. `convert` gives a model's own modules these classes, so their parameters, names and hooks stay."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

import gatequant as gq
from gatequant._operators import Activation
from gatequant.nn._glu import Glu
from gatequant.nn._probe import EXPERT_BIASES, Formula
from gatequant.nn._ragged import add_bias, group_of_each_row, route
from gatequant.nn._recipes import ROW_FORMATS, Mode, Recipe, make_recipe
from gatequant.nn._served_blocks import BlockWeight
from gatequant.nn._served_rows import RowWeight
from gatequant.nn._training import product_dtype, qat_linear, train_feed_forward, train_linear


@torch.library.custom_op("gatequant::refuse_served_gradient", mutates_args=())
def _refuse_gradient(grad: Tensor, like: Tensor) -> Tensor:
    """An operator, since torch.compile traces a backward pass long before anyone asks for it."""
    raise RuntimeError('a gradient reached a layer in mode="serve", which has none: use "qat" or "train"')


_refuse_gradient.register_fake(lambda grad, like: torch.empty_like(like))


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return y.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _refuse_gradient(grad, grad.new_empty(ctx.shape))


def _served_result(y: Tensor, x: Tensor) -> Tensor:
    """`y`, made to raise when a gradient for `x` reaches it."""
    result: Tensor = _NoBackward.apply(y, x) if x.requires_grad and torch.is_grad_enabled() else y
    return result


def _as_rows(x: Tensor) -> Tensor:
    return x[None] if x.ndim == 1 else x.flatten(0, -2)


def _shaped_like(x: Tensor, y: Tensor) -> Tensor:
    return y.view(*x.shape[:-1], y.shape[1])


def _learning_recipe(fmt: object, mode: Mode, activations: bool, options: Any, *shapes: tuple[int, int]) -> Recipe:
    if mode == "serve":
        raise ValueError('mode is "serve", but a new layer has no weights yet: load them, and then call convert')
    recipe = make_recipe(fmt, mode, activations, options)
    for shape in shapes:
        recipe.check_widths(*shape)
    return recipe


class Linear(nn.Linear):
    """torch.nn.Linear on quantized operands. `fmt`, `mode` and the other keywords are `convert`'s."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        fmt: object,
        mode: Mode = "qat",
        activations: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = _learning_recipe(fmt, mode, activations, options, (out_features, in_features))

    def forward(self, input: Tensor) -> Tensor:
        if self.recipe.mode == "qat":
            return qat_linear(self.recipe, input, self.weight, self.bias)
        return _shaped_like(input, train_linear(self.recipe, _as_rows(input), self.weight, self.bias))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.recipe}"


class ServedLinear(Linear):
    """What `convert` makes of a linear layer in mode="serve"."""

    served: BlockWeight | RowWeight
    part: slice | None
    """Its own rows, where gate and up are served as one weight."""
    like_weight: Tensor
    """Empty. It follows the model's dtype."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Dequantized anew, for a model that reads it."""
        return self.served.dequantize(self.like_weight.dtype)[self.part or slice(None)]

    def finish(self, y: Tensor) -> Tensor:
        """The layer's result, from the product with `served`."""
        return add_bias(y if self.part is None else y[:, self.part], self._parameters["bias"], None)

    def forward(self, input: Tensor) -> Tensor:
        served = self.served
        y = self.finish(served.multiply(served.operand(_as_rows(input.detach())), product_dtype(input)))
        return _served_result(_shaped_like(input, y.contiguous()), input)


def _serve_feed_forward(x: Tensor, glu: Glu, first: list[ServedLinear], down: ServedLinear) -> Tensor:
    w_first, w_down, dtype = first[0].served, down.served, product_dtype(x)
    operand = w_first.operand(x)
    gate_up: Any = w_first.multiply(operand, dtype)
    if len(first) == 1:
        gate_up = first[0].finish(gate_up)
    elif first[0].part is None:
        gate_up = first[0].finish(gate_up), first[1].finish(first[1].served.multiply(operand, dtype))
    elif first[0].bias is not None:
        gate_up = first[0].finish(gate_up), first[1].finish(gate_up)
    return down.finish(w_down.multiply(w_down.glu_operand(gate_up, glu), dtype))


class Converted(nn.Module):
    """The base of what is mixed into a model's own class."""

    mixed_from: tuple[type, type[nn.Module]]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle could not find the mixed class by its name."""
        if "mixed_from" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return _new_mixed, self.mixed_from, self.__getstate__()  # type: ignore[no-untyped-call]


@cache
def mixed_class(mixin: type, original: type) -> type[nn.Module]:
    """It keeps the original's name, by which transformers and accelerate know a class."""
    return type(original.__name__, (mixin, original), {"mixed_from": (mixin, original)})


def _new_mixed(mixin: type, original: type) -> nn.Module:
    return object.__new__(mixed_class(mixin, original))


def _is_watched(module: nn.Module) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or "forward" in module.__dict__


class FusedFeedForward(Converted):
    """Runs a gated layer of known formula through the fused calls.

    Whenever that would skip something, such as an adapter or a hook on one of its layers, the module's own
    forward method runs instead, and calls those layers one by one.
    """

    fused_formula: Formula

    def _fusable_layers(self) -> list[Any] | None:
        formula, children = self.fused_formula, self._modules
        layers: list[Any] = [children[name] for name in (*formula.first, formula.down)]
        if self.training and not formula.holds_in_training:
            return None
        if any(child is not None and _is_watched(child) for child in children.values()):
            return None
        recipe = getattr(layers[0], "recipe", None)
        if any(type(layer) not in (Linear, ServedLinear) or layer.recipe is not recipe for layer in layers):
            return None
        # Layers that were behind adapters when they were served have their own smoothing.
        if layers[0].recipe.fmt in ROW_FORMATS and len(layers) == 3 and layers[0].part is None:
            return None
        if layers[0].recipe.mode == "qat" or (layers[0].bias is None) != (layers[-2].bias is None):
            return None
        # In float16, T5 keeps its last layer in float32, since its results would overflow.
        first, down = (layer.like_weight if type(layer) is ServedLinear else layer.weight for layer in layers[-2:])
        return layers if first.dtype == down.dtype else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or (layers := self._fusable_layers()) is None:
            return super().forward(*args, **kwargs)
        x, glu, (*first, down) = args[0], self.fused_formula.glu, layers
        if down.recipe.mode == "serve":
            return _served_result(_shaped_like(x, _serve_feed_forward(_as_rows(x.detach()), glu, first, down)), x)
        bias = None if first[0].bias is None else torch.cat([layer.bias for layer in first])
        y = train_feed_forward(down.recipe, glu, _as_rows(x), [layer.weight for layer in first], bias, down.weight)
        return _shaped_like(x, y if down.bias is None else y + down.bias.to(y.dtype))


class StackedExperts(Converted):
    """Runs experts whose weights are stacked as `gate_up_proj` and `down_proj`."""

    recipe: Recipe
    glu: Glu
    stores_transposes: bool
    expert_count: int

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Takes tokens [T, D], the experts chosen for each [T, K], and their weights in the result [T, K]."""
        chosen, shares = sorted((*args, *kwargs.values()), key=torch.is_floating_point)  # each model has its own names
        return route(self.ragged, self.expert_count, hidden_states, chosen, shares)

    def ragged(self, tokens: Tensor, ends: Tensor, row_weight: Tensor | None = None) -> Tensor:
        """Takes tokens [M, D] sorted by expert, each expert's end row, and a weight for each row of the result."""
        recipe, ends = self.recipe, ends.int()
        if len(ends) != self.expert_count:
            raise ValueError(f"ends has {len(ends)} entries, but must have one for each of {self.expert_count} experts")
        in_order = (ends.diff(prepend=ends.new_zeros(1)) >= 0).all() & (ends[-1] == tokens.shape[0])
        torch._assert_async(in_order, "ends must hold end rows, not counts: never decreasing, and up to the last row")
        biases: list[Tensor | None] = [getattr(self, name, None) for name in EXPERT_BIASES]
        b_in, b_out = biases

        if recipe.mode == "serve":
            y = _served_result(self._serve(tokens.detach(), ends, b_in, b_out), tokens)
            return y if row_weight is None else y * row_weight[:, None].to(y.dtype)
        weights: tuple[Any, Any] = self.gate_up_proj, self.down_proj
        w_in, w_out = (weight.mT if self.stores_transposes else weight for weight in weights)
        if recipe.mode == "qat":
            y = qat_linear(recipe, self.glu(qat_linear(recipe, tokens, w_in, b_in, ends)), w_out, b_out, ends)
            return y if row_weight is None else y * row_weight[:, None].to(y.dtype)
        shares = None if row_weight is None else row_weight.float()
        y = train_feed_forward(recipe, self.glu, tokens, [w_in], b_in, w_out, shares, ends)
        if b_out is None:
            return y
        bias = b_out.index_select(0, group_of_each_row(ends, y.shape[0]))
        return y + (bias if shares is None else bias * shares[:, None]).to(y.dtype)

    def _serve(self, tokens: Tensor, ends: Tensor, b_in: Tensor | None, b_out: Tensor | None) -> Tensor:
        weights: tuple[Any, Any] = self.gate_up_proj, self.down_proj
        (first, down), dtype = weights, product_dtype(tokens)
        gate_up = add_bias(first.multiply(first.operand(tokens, ends), dtype, ends), b_in, ends)
        return add_bias(down.multiply(down.glu_operand(gate_up, self.glu, ends), dtype, ends), b_out, ends)

    def extra_repr(self) -> str:
        return f"{self.expert_count} experts, {self.glu.activation}, {self.recipe}"


def _checked_glu(activation: Activation, alpha: float, limit: float | None, up_bias: float) -> Glu:
    glu = Glu(activation, "left", alpha, limit, up_bias)
    gq.glu_quant(torch.empty(0, 2, dtype=torch.float32, device="cpu"), **glu.keywords())
    return glu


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
        glu = _checked_glu(activation, alpha, limit, up_bias)
        self.fused_formula = Formula(("gate_proj", "up_proj"), "down_proj", glu)
        shapes = (features, hidden), (features, hidden), (hidden, features)
        gate, up, down = (Linear(*shape, bias, device, dtype, **options) for shape in shapes)
        up.recipe = down.recipe = gate.recipe
        self.gate_proj, self.up_proj, self.down_proj = gate, up, down


class Experts(StackedExperts):
    """`count` gated layers, each with any number of tokens, or none. The gate is the first half of `gate_up_proj`."""

    def __init__(
        self,
        count: int,
        features: int,
        hidden: int,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        fmt: object,
        mode: Mode = "qat",
        activations: bool = True,
        activation: Activation = "silu",
        alpha: float = 1.0,
        limit: float | None = None,
        up_bias: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__()
        shapes = {"gate_up_proj": (2 * hidden, features), "down_proj": (features, hidden)}
        self.recipe = _learning_recipe(fmt, mode, activations, options, *shapes.values())
        self.glu = _checked_glu(activation, alpha, limit, up_bias)
        self.expert_count, self.stores_transposes = count, False
        for name, (outputs, inputs) in shapes.items():
            weight = torch.empty(count, outputs, inputs, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(weight.uniform_(-(inputs**-0.5), inputs**-0.5)))
            self.register_parameter(f"{name}_bias", nn.Parameter(weight.new_zeros(count, outputs)) if bias else None)
