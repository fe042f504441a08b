"""Gated activations in float64, and how far from them a correct kernel may be. Nothing here calls the library."""

import math
from collections.abc import Callable

import numpy as np

from gatequant.cli.files import Array

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda gate: gate / (1 + np.exp(-gate)),
    "gelu_tanh": lambda gate: gate / (1 + np.exp(-math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3))),
    "gelu": lambda gate: gate / 2 * np.vectorize(math.erfc, otypes=[float])(-gate / math.sqrt(2)),
    "relu2": lambda gate: np.maximum(gate, 0) ** 2,
}
# The accuracy that docs/operators.md promises.
RELATIVE_ERROR = 2.0**-16
SMALLEST_NORMAL = 2.0**-126
SMALLEST_SIGMOID = math.exp(-80)
CHUNK_ELEMENTS = 1 << 16


def rounded(values: Array, like: Array) -> Array:
    return values.astype(np.float32).astype(like.dtype)


def activation_range(activation: str, gate: Array) -> tuple[Array, Array]:
    """The values nearest to zero, and farthest from it, that a correct kernel may give the activated gate."""
    wide = gate.astype(np.float64)
    exact = ACTIVATIONS[activation](wide)
    may_flush = np.abs(exact) < np.maximum(SMALLEST_NORMAL, SMALLEST_SIGMOID * np.abs(wide))
    return exact * np.where(may_flush, 0, 1 - RELATIVE_ERROR), exact * (1 + RELATIVE_ERROR)


@np.errstate(all="ignore")
def swiglu_variants(gate: Array, up: Array) -> tuple[Array, Array, Array]:
    """SiLU(gate) * up in the input's dtype: its least and greatest magnitudes, and what unfused code gives."""
    least, greatest, unfused = (np.empty(gate.shape, gate.dtype) for _ in range(3))
    step = max(1, CHUNK_ELEMENTS // gate.shape[1])
    for start in range(0, len(gate), step):
        rows = slice(start, start + step)
        (near, far), factor = activation_range("silu", gate[rows]), up[rows].astype(np.float64)
        least[rows] = rounded(near * factor * (np.abs(near * factor) >= SMALLEST_NORMAL), gate)
        greatest[rows] = rounded(far * factor, gate)
        unfused[rows] = rounded(rounded(far / (1 + RELATIVE_ERROR), gate) * factor, gate)
    return least, greatest, unfused


@np.errstate(all="ignore")
def geglu_range(gate: Array, up: Array, scale: Array, approximate: str, limit: float) -> list[Array]:
    """The two ends of what a correct GateGeluQuant may give each element."""
    ends = []
    for activated in activation_range("gelu_tanh" if approximate == "tanh" else "gelu", gate):
        product = rounded(rounded(activated, gate) * up.astype(np.float64), gate).astype(np.float32)
        ends.append(np.nan_to_num(np.rint(product.clip(-limit, limit) * scale)).clip(-128, 127))
    return ends


def between(values: Array, one_end: Array, other_end: Array) -> Array:
    inside: Array = (np.minimum(one_end, other_end) <= values) & (values <= np.maximum(one_end, other_end))
    return inside


def round_to(ladder: Array, values: Array, mode: str) -> Array:
    """Rounds to a format's values, which `ladder` lists in order, and saturates."""
    values = values.clip(ladder[0], ladder[-1])
    below = (np.searchsorted(ladder, values, side="right") - 1).clip(max=len(ladder) - 2)
    if mode == "floor":
        go_up = values == ladder[-1]
    else:
        middle = (ladder[below] + ladder[below + 1]) / 2
        below_is_odd = (below - len(ladder) // 2) % 2 == 1  # codes count outward from the zero in the middle
        go_up = np.where(values == middle, below_is_odd if mode == "rint" else values > 0, values > middle)
    result: Array = ladder[below + go_up]
    return result
