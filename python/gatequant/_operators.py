"""The public calls. docs/operators.md says exactly what each computes.

Each takes torch tensors or NumPy arrays and returns the same kind. `x` is [M, 2N], or a pair (gate, up) of
[M, N]; leading dimensions count as rows. `out` is an earlier result of the same call, or memory of its shapes, to be
overwritten.
"""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Literal, TypeAlias

import numpy as np

from gatequant import _native
from gatequant._describe import mx_places
from gatequant._hosts import ends_like, format_name, is_exporting, run
from gatequant._results import Array, DualAxis, Layout, MxPair, MxTensor, ScaledRows

Activation: TypeAlias = Literal["silu", "gelu_tanh", "gelu", "relu2"]
Gate: TypeAlias = Literal["left", "right", "interleaved"]
Axes: TypeAlias = Literal["both", "row", "col"]
ScaleRule: TypeAlias = Literal["rceil", "floor", "ceil", "even"]
Rounding: TypeAlias = Literal["rint", "floor", "round"]

_SEQUENCES = (tuple, list)
_ARRAY_OF_ROLE = {
    "row_data": attrgetter("row.data"),
    "row_scales": attrgetter("row.scales"),
    "col_data": attrgetter("col.data"),
    "col_scales": attrgetter("col.scales"),
    "padded_ends": attrgetter("col.group_ends"),
    "row_weight_grad": attrgetter("row_weight_grad"),
}


def gate_gelu_quant(
    x: Array | tuple[Array, Array],
    scale: Array,
    *,
    constrain: bool | None = None,
    clamp_value: float | None = None,
    approximate: Literal["tanh", "none"] = "tanh",
    out: Array | None = None,
) -> Array:
    """GELU(left half) * right half, times float32 `scale[column]`, rounded and saturated to int8 [M, N].

    With `constrain=True`, the product is clamped to ±`clamp_value` (128 by default) before it is scaled.
    """
    if clamp_value is None:
        clamp_value = 128.0
    elif constrain is None:
        raise ValueError(
            f"clamp_value is {clamp_value}, but constrain is left out: pass True to clamp, or False not to"
        )
    gates, up = _halves(x) if isinstance(x, _SEQUENCES) else (x, None)
    arguments = (gates, scale, constrain, clamp_value, approximate, up)
    result: Array = run("gate_gelu_quant", arguments, None if out is None else [out])
    return result if out is None else out


def swiglu_mx_quant_with_dual_axis(
    x: Array | tuple[Array, Array],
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
    if activate_left is None:  # torch would take it for False
        raise TypeError("activate_left is None, but must be a bool")
    gates, up = _halves(x) if isinstance(x, _SEQUENCES) else (x, None)
    if type(dst_type) is not int:
        dst_type = _dst_type_number(dst_type)
    if group_index is not None:
        group_index = ends_like(group_index, gates)
    arguments = (gates, group_index, activate_left, round_mode, scale_alg, dst_type, max_dtype_value, up)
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
    allow_unused_rows: bool = False,
    layout: Layout = "plain",
    out: MxPair[Array] | None = None,
) -> MxPair[Array]:
    """`v` in MX blocks of 32 along its rows, down its columns, or both.

    `fmt` is "e4m3", "e5m2", "e2m1", "e1m2" or a dtype. `group_ends` holds each group's end row. With
    `allow_unused_rows` the last may stop short; later rows are not read, and give zeros. The "gemm" layout is the
    one that scaled matrix products take.
    """
    mx = (fmt, axes, scale_rule, rounding, layout, group_ends, allow_unused_rows)
    return _run_mx("mx_quant", (v,), (), v, 2, False, mx, out)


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
    scale_rule: ScaleRule = "rceil",
    rounding: Rounding = "rint",
    group_ends: Array | Sequence[int] | None = None,
    allow_unused_rows: bool = False,
    layout: Layout = "plain",
    out: MxPair[Array] | None = None,
) -> MxPair[Array]:
    """activation(gate) * (up + `up_bias`) * `row_weight[row]`, quantized as by `mx_quant`.

    SiLU is gate * sigmoid(`alpha` * gate). `limit` caps the gate from above and clamps up on both sides.
    """
    gates, up = _halves(x) if isinstance(x, _SEQUENCES) else (x, None)
    inputs = (gates, activation, gate, alpha, limit, up_bias, row_weight)
    mx = (fmt, axes, scale_rule, rounding, layout, group_ends, allow_unused_rows)
    return _run_mx("glu_mx_quant", inputs, (up,), gates, 1 if up is None else 2, False, mx, out)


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
    scale_rule: ScaleRule = "rceil",
    rounding: Rounding = "rint",
    group_ends: Array | Sequence[int] | None = None,
    allow_unused_rows: bool = False,
    layout: Layout = "plain",
    out: MxPair[Array] | None = None,
) -> MxPair[Array]:
    """The [M, 2N] gradient of `x`, given the [M, N] `grad` of `glu_mx_quant`'s activation, quantized.

    With `row_weight`, that weight's gradient is the result's `row_weight_grad`.
    """
    gates, up = _halves(x) if isinstance(x, _SEQUENCES) else (x, None)
    inputs = (grad, gates, activation, gate, alpha, limit, up_bias, row_weight)
    mx = (fmt, axes, scale_rule, rounding, layout, group_ends, allow_unused_rows)
    return _run_mx("glu_backward_mx_quant", inputs, (up,), grad, 4, row_weight is not None, mx, out)


def glu_quant(
    x: Array | tuple[Array, Array],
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
    gates, up = _halves(x) if isinstance(x, _SEQUENCES) else (x, None)
    arguments = (gates, activation, gate, alpha, limit, up_bias, row_weight, format_name(fmt), block, smooth, up)
    if out is None:
        return ScaledRows(*run("glu_quant", arguments, None))
    run("glu_quant", arguments, _several(out))
    return ScaledRows(*out)


def quant(
    v: Array,
    *,
    fmt: object = "int8",
    block: int | None = None,
    smooth: Array | None = None,
    out: Sequence[Array] | None = None,
) -> ScaledRows[Array]:
    """`glu_quant` with no activation."""
    arrays = run("quant", (v, format_name(fmt), block, smooth), None if out is None else _several(out))
    return ScaledRows(*(arrays if out is None else out))


def _halves(x: Sequence[Any]) -> Sequence[Any]:
    if len(x) != 2 or x[1] is None:
        raise TypeError(f"x is a {type(x).__name__}, so it must be two arrays: gate and up")
    return x


def _dst_type_number(dst_type: object) -> int:
    if isinstance(dst_type, (int, np.integer)):
        return int(dst_type)
    name = "e1m2" if str(dst_type) == "torch.uint8" else format_name(dst_type)  # NumPy's holds either FP4
    if name not in _native.mx_formats:
        raise ValueError(f'dst_type is "{name}", but must be one of {", ".join(_native.mx_formats)}, or its number')
    return _native.mx_formats[name]


def _several(out: object) -> list[Any]:
    if not isinstance(out, _SEQUENCES):
        raise TypeError(f"out is of type {type(out).__name__}, but must be a tuple of the call's outputs")
    return list(out)


def _arrays_of(pair: MxPair[Any], places: dict[str, int]) -> list[Any]:
    """A pair's memory, in the order of the operator's outputs."""
    if not isinstance(pair, MxPair):
        raise TypeError(f"out is of type {type(pair).__name__}, but must be an MxPair")
    held = (pair.row is not None, pair.col is not None, pair.row_weight_grad is not None)
    if held != ("row_data" in places, "col_data" in places, "row_weight_grad" in places):
        raise ValueError(f"out has other sides than this call's outputs, which are {', '.join(places)}")
    return [_ARRAY_OF_ROLE[role](pair) for role in places]


def _redescribe(side: MxTensor[Any], now: MxTensor[Any], exporting: bool) -> None:
    """Overwritten memory may now hold other groups, or another format of the same size."""
    if not exporting:
        side.shape, side.fmt, side.axis, side.layout = now.shape, now.fmt, now.axis, now.layout
        side.group_ends, side.unpadded_ends, side.allow_unused_rows = (
            now.group_ends,
            now.unpadded_ends,
            now.allow_unused_rows,
        )
        return
    # An exported program can change its arguments' tensors, and nothing else of them.
    for name in ("shape", "fmt", "axis", "layout", "allow_unused_rows", "group_ends", "unpadded_ends"):
        old, new = getattr(side, name), getattr(now, name)
        if getattr(old, "shape", old) != getattr(new, "shape", new):
            raise ValueError(f"out has another {name} than this call's result, which an exported program cannot change")
        if hasattr(new, "shape") and old is not new:
            old.copy_(new)


def _run_mx(
    operator: str,
    inputs: tuple[object, ...],
    appended: tuple[object, ...],
    matrix: Any,
    halves: int,
    weighted: bool,
    mx: tuple[Any, ...],
    out: MxPair[Any] | None,
) -> MxPair[Any]:
    """The quantized matrix has `matrix`'s rows, and `halves` times half its width."""
    fmt, axes, scale_rule, rounding, layout, given_ends, allow_unused_rows = mx
    fmt = format_name(fmt)
    ends = (
        None if given_ends is None else ends_like(given_ends, matrix)
    )  # torch 2.11 cannot export a parameter's own None
    arguments = (*inputs, fmt, axes, scale_rule, rounding, layout, ends, *appended, allow_unused_rows)
    places = mx_places(operator, fmt, axes, layout, ends is not None, weighted)
    if out is None:
        arrays = run(operator, arguments, None)
    else:
        arrays = _arrays_of(out, places)
        run(operator, arguments, arrays)

    if ends is not None and ends is given_ends:  # the caller may go on to change them
        ends = ends.copy() if isinstance(ends, np.ndarray) else ends.clone()
    sizes = matrix.shape  # slicing a torch.Size is slow enough to show in a small call
    shape = (sizes[0] if len(sizes) == 2 else math.prod(sizes[:-1]), sizes[-1] * halves // 2)
    row = col = None
    if "row_data" in places:
        data, scales = arrays[places["row_data"]], arrays[places["row_scales"]]
        row = MxTensor(data, scales, shape, fmt, "row", layout, ends, None, allow_unused_rows)
    if "col_data" in places:
        data, scales = arrays[places["col_data"]], arrays[places["col_scales"]]
        col = MxTensor(data, scales, shape, fmt, "col", layout, ends, None, allow_unused_rows)
        if "padded_ends" in places:
            col.group_ends, col.unpadded_ends = arrays[places["padded_ends"]], ends
    if out is None:
        return MxPair(row, col, arrays[places["row_weight_grad"]] if weighted else None)
    exporting = is_exporting()
    for side, now in ((out.row, row), (out.col, col)):
        if side is not None and now is not None:
            _redescribe(side, now, exporting)
    return out
