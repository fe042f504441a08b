"""The public calls. docs/operators.md says exactly what each computes.

Each takes torch tensors or NumPy arrays and returns the same kind. `x` is [M, 2N]; leading dimensions count
as rows. `out` is an earlier result of the same call, or memory of its shapes, to be overwritten.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from gatequant import _native
from gatequant._hosts import ends_like, format_name, run
from gatequant._results import Array, DualAxis, Layout, MxPair, MxTensor, ScaledRows

Activation: TypeAlias = Literal["silu", "gelu_tanh", "gelu"]
Gate: TypeAlias = Literal["left", "right", "interleaved"]
Axes: TypeAlias = Literal["both", "row", "col"]
ScaleRule: TypeAlias = Literal["rceil", "floor", "ceil", "even"]
Rounding: TypeAlias = Literal["rint", "floor", "round"]


def gate_gelu_quant(
    x: Array,
    scale: Array,
    *,
    constrain: bool = False,
    clamp_value: float = 128.0,
    approximate: Literal["tanh", "none"] = "tanh",
    out: Array | None = None,
) -> Array:
    """GELU(left half) * right half, times float32 `scale[column]`, rounded and saturated to int8 [M, N].

    With `constrain`, the product is clamped to ±`clamp_value` before it is scaled.
    """
    _refuse_none("constrain", constrain)
    arguments = (x, scale, constrain, clamp_value, approximate)
    result: Array = run("gate_gelu_quant", arguments, None if out is None else [out])
    return result if out is None else out


def swiglu_mx_quant_with_dual_axis(
    x: Array,
    group_index: Array | Sequence[int] | None = None,
    *,
    activate_left: bool = True,
    round_mode: Rounding = "rint",
    scale_alg: int = 0,
    dst_type: object = 35,
    max_dtype_value: float = 0.0,
    out: Sequence[Array] | None = None,
) -> DualAxis[Array]:
    """SiLU(gate) * up of a 2-D, 16-bit `x`, in MX blocks along the rows and down the columns.

    `activate_left=True` puts the left half through SiLU. `dst_type` is 35 or "e5m2", 36 or "e4m3",
    40 or "e2m1", 41 or "e1m2", or a dtype. `group_index` holds each group's end row; column blocks restart
    there. `scale_alg` 0 is OCP's scale rule and 1 is cuBLAS's.
    """
    _refuse_none("activate_left", activate_left)
    if type(dst_type) is not int:
        dst_type = _dst_type_number(dst_type)
    if group_index is not None:
        group_index = ends_like(group_index, x)
    arguments = (x, group_index, activate_left, round_mode, scale_alg, dst_type, max_dtype_value)
    if out is None:
        return DualAxis(*run("swiglu_mx_quant_with_dual_axis", arguments, None))
    run("swiglu_mx_quant_with_dual_axis", arguments, _several(out))
    return DualAxis(*out)


def mx_quant(
    v: Array,
    *,
    fmt: object = "e4m3",
    axes: Axes = "both",
    scale_rule: ScaleRule = "rceil",
    rounding: Rounding = "rint",
    group_ends: Array | Sequence[int] | None = None,
    layout: Layout = "plain",
    out: MxPair[Array] | None = None,
) -> MxPair[Array]:
    """`v` in MX blocks of 32 along its rows, down its columns, or both.

    `fmt` is "e4m3", "e5m2", "e2m1", "e1m2" or a dtype. `group_ends` holds each group's end row; rows past
    the last are not read, and give zeros. The "gemm" layout is the one that scaled matrix products take.
    """
    return _run_mx("mx_quant", (v,), v, 1, fmt, axes, scale_rule, rounding, layout, group_ends, out)


def glu_mx_quant(
    x: Array,
    *,
    activation: Activation = "silu",
    gate: Gate = "left",
    alpha: float = 1.0,
    limit: float | None = None,
    up_bias: float = 0.0,
    row_weight: Array | None = None,
    fmt: object = "e4m3",
    axes: Axes = "both",
    scale_rule: ScaleRule = "rceil",
    rounding: Rounding = "rint",
    group_ends: Array | Sequence[int] | None = None,
    layout: Layout = "plain",
    out: MxPair[Array] | None = None,
) -> MxPair[Array]:
    """activation(gate) * (up + `up_bias`) * `row_weight[row]`, quantized as by `mx_quant`.

    SiLU is gate * sigmoid(`alpha` * gate). `limit` caps the gate from above and clamps up on both sides.
    """
    inputs = (x, activation, gate, alpha, limit, up_bias, row_weight)
    return _run_mx("glu_mx_quant", inputs, x, 2, fmt, axes, scale_rule, rounding, layout, group_ends, out)


def glu_backward_mx_quant(
    grad: Array,
    x: Array,
    *,
    activation: Activation = "silu",
    gate: Gate = "left",
    alpha: float = 1.0,
    limit: float | None = None,
    up_bias: float = 0.0,
    row_weight: Array | None = None,
    fmt: object = "e4m3",
    axes: Axes = "both",
    scale_rule: ScaleRule = "rceil",
    rounding: Rounding = "rint",
    group_ends: Array | Sequence[int] | None = None,
    layout: Layout = "plain",
    out: MxPair[Array] | None = None,
) -> MxPair[Array]:
    """The [M, 2N] gradient of `x`, given the [M, N] `grad` of `glu_mx_quant`'s activation, quantized.

    With `row_weight`, that weight's gradient is the result's `row_weight_grad`.
    """
    inputs = (grad, x, activation, gate, alpha, limit, up_bias, row_weight)
    return _run_mx("glu_backward_mx_quant", inputs, x, 1, fmt, axes, scale_rule, rounding, layout, group_ends, out)


def glu_quant(
    x: Array,
    *,
    activation: Activation = "silu",
    gate: Gate = "left",
    alpha: float = 1.0,
    limit: float | None = None,
    up_bias: float = 0.0,
    row_weight: Array | None = None,
    fmt: object = "int8",
    block: int | None = None,
    smooth: Array | None = None,
    out: Sequence[Array] | None = None,
) -> ScaledRows[Array]:
    """`glu_mx_quant`'s activation times `smooth[column]`, as "int8" or "e4m3" data with float32 scales.

    There is one scale for each row, or with `block=128` for each 128 columns of it.
    """
    arguments = (x, activation, gate, alpha, limit, up_bias, row_weight, format_name(fmt), block, smooth)
    if out is None:
        return ScaledRows(*run("glu_quant", arguments, None))
    run("glu_quant", arguments, _several(out))
    return ScaledRows(*out)


def _refuse_none(name: str, flag: bool | None) -> None:
    """torch would take None for False."""
    if flag is None:
        raise TypeError(f"{name} is None, but must be a bool")


def _dst_type_number(dst_type: object) -> int:
    if isinstance(dst_type, (int, np.integer)):
        return int(dst_type)
    name = format_name(dst_type)
    if name not in _native.mx_formats:
        raise ValueError(f'dst_type is "{name}", but must be one of {", ".join(_native.mx_formats)}, or its number')
    return _native.mx_formats[name]


def _several(out: object) -> list[Any]:
    if not isinstance(out, (tuple, list)):
        raise TypeError(f"out is of type {type(out).__name__}, but must be a tuple of the call's outputs")
    return list(out)


def _arrays_of(pair: MxPair[Any], axes: str) -> list[Any]:
    """A pair's memory, in the order of the operators' outputs."""
    if not isinstance(pair, MxPair):
        raise TypeError(f"out is of type {type(pair).__name__}, but must be an MxPair")
    row, col = pair.row, pair.col
    if (row is None, col is None) != (axes == "col", axes == "row"):
        raise ValueError(f'out has other sides than axes="{axes}" asks for')
    arrays = [] if row is None else [row.data, row.scales]
    if col is not None:
        arrays += [col.data, col.scales]
        if col.unpadded_ends is not None:
            arrays.append(col.group_ends)
    return arrays if pair.row_weight_grad is None else [*arrays, pair.row_weight_grad]


def _redescribe(side: MxTensor[Any] | None, now: MxTensor[Any] | None) -> None:
    """Overwritten memory may now hold other groups, or another format of the same size."""
    if side is not None and now is not None:
        side.shape, side.fmt, side.layout = now.shape, now.fmt, now.layout
        side.group_ends, side.unpadded_ends = now.group_ends, now.unpadded_ends


def _run_mx(
    operator: str,
    inputs: tuple[object, ...],
    matrix: Any,
    inputs_per_value: int,
    fmt: object,
    axes: Axes,
    scale_rule: ScaleRule,
    rounding: Rounding,
    layout: Layout,
    ends: Any,
    out: MxPair[Any] | None,
) -> MxPair[Any]:
    name = format_name(fmt)
    ends = None if ends is None else ends_like(ends, matrix)  # torch 2.11 cannot export a parameter's own None
    arguments = (*inputs, name, axes, scale_rule, rounding, layout, ends)
    if out is None:
        arrays = run(operator, arguments, None)
    else:
        arrays = _arrays_of(out, axes)
        run(operator, arguments, arrays)

    sizes = matrix.shape  # slicing a torch.Size is slow enough to show in a small call
    shape = (sizes[0] if len(sizes) == 2 else math.prod(sizes[:-1]), sizes[-1] // inputs_per_value)
    rest = iter(arrays)
    row = col = None
    if axes != "col":
        row = MxTensor(next(rest), next(rest), shape, name, "row", layout, ends)
    if axes != "row":
        col = MxTensor(next(rest), next(rest), shape, name, "col", layout, ends)
        if layout == "gemm" and ends is not None:
            col.group_ends, col.unpadded_ends = next(rest), ends
    if out is None:
        return MxPair(row, col, next(rest, None))
    _redescribe(out.row, row)
    _redescribe(out.col, col)
    return out
