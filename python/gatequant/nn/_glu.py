"""The gated activation between a feed-forward layer's products, and how to recognize it from its values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

import gatequant as gq
from gatequant._operators import Activation, Gate

GateUp: TypeAlias = Tensor | tuple[Tensor, Tensor]

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu2": lambda gate: F.relu(gate).square(),
}
_SIDES: tuple[Gate, ...] = ("left", "right", "interleaved")
_HUGE, _SMALL = 2.0**30, 2.0**-3
_TOLERANCE = 2e-6  # the two GELUs differ by a hundred times more


@dataclass(frozen=True)
class Glu:
    """The keywords of glu_mx_quant that give the formula."""

    activation: Activation = "silu"
    gate: Gate = "left"
    alpha: float = 1.0
    limit: float | None = None
    up_bias: float = 0.0

    def keywords(self) -> dict[str, Any]:
        shape = {"alpha": self.alpha, "limit": self.limit, "up_bias": self.up_bias}
        return {"activation": self.activation, "gate": self.gate, **shape}

    def halves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Gate and up, as views."""
        if self.gate == "interleaved":
            return x[..., ::2], x[..., 1::2]
        left, right = x.chunk(2, dim=-1)
        return (left, right) if self.gate == "left" else (right, left)

    def __call__(self, x: GateUp) -> Tensor:
        """The formula in plain torch, which autograd can differentiate."""
        gate, up = x if isinstance(x, tuple) else self.halves(x)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        activated = ACTIVATIONS[self.activation](gate) if self.alpha == 1 else gate * torch.sigmoid(self.alpha * gate)
        return activated * (up + self.up_bias if self.up_bias else up)


def checked_glu(activation: Activation, alpha: float, limit: float | None, up_bias: float) -> Glu:
    """The kernels refuse a bad setting now, and not in the first pass."""
    glu = Glu(activation, "left", alpha, limit, up_bias)
    gq.glu_quant(torch.empty(0, 2, dtype=torch.float32, device="cpu"), **glu.keywords())
    return glu


def recognize(function: Callable[[Tensor], Tensor], width: int) -> Glu | None:
    """The Glu that agrees with `function`, from float64 [M, 2 * width] to [M, width], at every magnitude."""
    rows = 2 * (4096 // width + 3)
    generator = torch.Generator().manual_seed(0)
    normal = torch.randn(3, rows, width, dtype=torch.float64, generator=generator)
    magnitudes = torch.where(normal[2] > 0, 10 ** (6 * normal[2].clamp(max=2) - 4), 3.0)
    gate, up = normal[0] * magnitudes, normal[1] * magnitudes.flip(0)
    # The first values of a column give the formula's constants away.
    gate[:5, 0] = gate.new_tensor([_HUGE, _HUGE, _HUGE, _SMALL, _SMALL])
    up[:5, 0] = up.new_tensor([0, _SMALL, _HUGE, 0, _SMALL])

    for side in _SIDES:
        x = gate.new_empty(rows, 2 * width)
        for half, values in zip(Glu(gate=side).halves(x), (gate, up), strict=True):
            half.copy_(values)
        hidden = function(x.clone()).double()
        limit, up_bias, alpha = _constants(hidden[:5, 0])
        plain = Glu("silu", side, 1.0, limit, up_bias)
        bound = torch.inf if limit is None else limit
        slack = _TOLERANCE * gate.clamp(max=bound).abs() * (up.abs().clamp(max=bound) + abs(up_bias))
        for glu in (*(replace(plain, activation=name) for name in ACTIVATIONS), replace(plain, alpha=alpha)):
            wanted = glu(x)
            if glu.alpha > 0 and ((hidden - wanted).abs() <= slack + _TOLERANCE * wanted.abs()).all():
                return glu
    return None


def _constants(hidden: Tensor) -> tuple[float | None, float, float]:
    """Solves for limit, up_bias and SiLU's alpha. For a fixed gate, the result is a straight line in up."""
    slope = (hidden[1] - hidden[0]) / _SMALL
    up_bias = hidden[0] / slope
    limit = hidden[2] / slope - up_bias
    alpha = torch.logit((hidden[4] - hidden[3]) / _SMALL**2) / _SMALL
    return _rounded(limit) if limit < _HUGE / 2 else None, _rounded(up_bias), _rounded(alpha)


def _rounded(value: Tensor) -> float:
    return float(f"{value:.7g}")
