"""The public calls that take a block format. _operators.py says what all calls have in common."""

from collections.abc import Sequence
from typing import Literal

from gatequant._hosts import SEQUENCES, ends_like, format_name, run
from gatequant._operators import Activation, Axes, Gate, Rounding, ScaleRule, halves
from gatequant._pairs import recipe_arguments, run_mx
from gatequant._results import AmaxScope, Array, Layout, MxPair


def mx_quant(
    v: Array,
    *,
    fmt: object = "e4m3",
    axes: Axes = "both",
    scale_rule: ScaleRule | None = None,
    rounding: Rounding = "rint",
    group_ends: Array | Sequence[int] | None = None,
    allow_unused_rows: bool = False,
    layout: Layout = "plain",
    square: bool = False,
    hadamard: bool = False,
    amax: AmaxScope | Array | None = "tensor",
    seed: int | Array | None = None,
    out: MxPair[Array] | None = None,
) -> MxPair[Array]:
    """`v` in blocks along its rows, down its columns, or both. docs/formats.md has the formats and their options.

    `group_ends` holds each group's end row. With `allow_unused_rows` the last may stop short; later rows are not
    read, and give zeros. The "gemm" layout is the one that scaled matrix products take.
    """
    mx = (format_name(fmt), axes, scale_rule, rounding, layout)
    recipe = recipe_arguments(square, hadamard, amax, seed)
    return run_mx("mx_quant", (v,), mx, group_ends, (allow_unused_rows,), recipe, out)


def glu_mx_quant(
    x: Array | tuple[Array, Array],
    *,
    activation: Activation = "silu",
    gate: Gate = "left",
    alpha: float = 1.0,
    limit: float | None = None,
    up_bias: float = 0.0,
    row_weight: Array | None = None,
    fmt: object = "e4m3",
    axes: Axes = "both",
    scale_rule: ScaleRule | None = None,
    rounding: Rounding = "rint",
    group_ends: Array | Sequence[int] | None = None,
    allow_unused_rows: bool = False,
    layout: Layout = "plain",
    square: bool = False,
    hadamard: bool = False,
    amax: AmaxScope | Array | None = "tensor",
    seed: int | Array | None = None,
    out: MxPair[Array] | None = None,
) -> MxPair[Array]:
    """activation(gate) * (up + `up_bias`) * `row_weight[row]`, quantized as by `mx_quant`.

    SiLU is gate * sigmoid(`alpha` * gate). `limit` caps the gate from above and clamps up on both sides.
    """
    gates, up = halves(x) if isinstance(x, SEQUENCES) else (x, None)
    inputs = (gates, activation, gate, alpha, limit, up_bias, row_weight)
    mx = (format_name(fmt), axes, scale_rule, rounding, layout)
    recipe = recipe_arguments(square, hadamard, amax, seed)
    return run_mx("glu_mx_quant", inputs, mx, group_ends, (up, allow_unused_rows), recipe, out)


def glu_backward_mx_quant(
    grad: Array,
    x: Array | tuple[Array, Array],
    *,
    activation: Activation = "silu",
    gate: Gate = "left",
    alpha: float = 1.0,
    limit: float | None = None,
    up_bias: float = 0.0,
    row_weight: Array | None = None,
    fmt: object = "e4m3",
    axes: Axes = "both",
    scale_rule: ScaleRule | None = None,
    rounding: Rounding = "rint",
    group_ends: Array | Sequence[int] | None = None,
    allow_unused_rows: bool = False,
    layout: Layout = "plain",
    square: bool = False,
    hadamard: bool = False,
    amax: AmaxScope | Array | None = "tensor",
    seed: int | Array | None = None,
    out: MxPair[Array] | None = None,
) -> MxPair[Array]:
    """The [M, 2N] gradient of `x`, given the [M, N] `grad` of `glu_mx_quant`'s activation, quantized.

    With `row_weight`, that weight's gradient is the result's `row_weight_grad`.
    """
    gates, up = halves(x) if isinstance(x, SEQUENCES) else (x, None)
    inputs = (grad, gates, activation, gate, alpha, limit, up_bias, row_weight)
    mx = (format_name(fmt), axes, scale_rule, rounding, layout)
    recipe = recipe_arguments(square, hadamard, amax, seed)
    return run_mx("glu_backward_mx_quant", inputs, mx, group_ends, (up, allow_unused_rows), recipe, out)


def fake_quant(
    v: Array,
    fmt: object = "e4m3",
    *,
    axis: Literal["row", "col"] = "row",
    scale_rule: ScaleRule | None = None,
    rounding: Rounding = "rint",
    group_ends: Array | Sequence[int] | None = None,
    allow_unused_rows: bool = False,
    square: bool = False,
    hadamard: bool = False,
    amax: AmaxScope | Array | None = "tensor",
    seed: int | Array | None = None,
    out: Array | None = None,
) -> Array:
    """One side of `mx_quant`, dequantized to `v`'s dtype and shape in the same pass. Its gradient is the identity."""
    ends = None if group_ends is None else ends_like(group_ends, v)
    arguments = (v, format_name(fmt), axis, scale_rule, rounding, ends, allow_unused_rows)
    recipe = recipe_arguments(square, hadamard, amax, seed)
    result: Array = run("fake_quant", arguments + recipe, None if out is None else [out])
    return result if out is None else out
