"""Ragged experts with stacked weights."""

from typing import Any

import torch
from torch import Tensor, nn

from gatequant._operators import Activation
from gatequant.nn._glu import Glu, checked_glu
from gatequant.nn._linear import learning_recipe, served_result
from gatequant.nn._mixing import Converted
from gatequant.nn._probe import EXPERT_BIASES
from gatequant.nn._ragged import add_bias, group_of_each_row, route
from gatequant.nn._recipes import Mode, Recipe
from gatequant.nn._training import product_dtype, qat_linear, train_feed_forward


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
            y = served_result(self._serve(tokens.detach(), ends, b_in, b_out), tokens)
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
        self.recipe = learning_recipe(fmt, mode, activations, options, *shapes.values())
        self.glu = checked_glu(activation, alpha, limit, up_bias)
        self.expert_count, self.stores_transposes = count, False
        for name, (outputs, inputs) in shapes.items():
            weight = torch.empty(count, outputs, inputs, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(weight.uniform_(-(inputs**-0.5), inputs**-0.5)))
            self.register_parameter(f"{name}_bias", nn.Parameter(weight.new_zeros(count, outputs)) if bias else None)
