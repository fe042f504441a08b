"""The linear layers. `convert` gives a model's own modules these classes, so their parameters and hooks stay."""

from typing import Any

import torch
from torch import Tensor, nn

from gatequant.nn._ragged import add_bias
from gatequant.nn._recipes import Mode, Recipe, make_recipe
from gatequant.nn._served_blocks import BlockWeight
from gatequant.nn._served_rows import RowWeight
from gatequant.nn._training import product_dtype, qat_linear, train_linear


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


def served_result(y: Tensor, x: Tensor) -> Tensor:
    """`y`, made to raise when a gradient for `x` reaches it."""
    result: Tensor = _NoBackward.apply(y, x) if x.requires_grad and torch.is_grad_enabled() else y
    return result


def as_rows(x: Tensor) -> Tensor:
    return x[None] if x.ndim == 1 else x.flatten(0, -2)


def shaped_like(x: Tensor, y: Tensor) -> Tensor:
    return y.view(*x.shape[:-1], y.shape[1])


def learning_recipe(fmt: object, mode: Mode, activations: bool, options: Any, *shapes: tuple[int, int]) -> Recipe:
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
        self.recipe = learning_recipe(fmt, mode, activations, options, (out_features, in_features))

    def forward(self, input: Tensor) -> Tensor:
        if self.recipe.mode == "qat":
            return qat_linear(self.recipe, input, self.weight, self.bias)
        return shaped_like(input, train_linear(self.recipe, as_rows(input), self.weight, self.bias))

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
        y = self.finish(served.multiply(served.operand(as_rows(input.detach())), product_dtype(input)))
        return served_result(shaped_like(input, y.contiguous()), input)
