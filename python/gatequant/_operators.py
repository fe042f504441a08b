"""The public calls, but for those in _mx.py. docs/operators.md says exactly what each computes.

Each takes torch tensors or NumPy arrays and returns the same kind. `x` is [M, 2N], or a pair (gate, up) of
[M, N]; leading dimensions count as rows. `out` is an earlier result of the same call, or memory of its shapes, to be
overwritten.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from gatequant import _native
from gatequant._hosts import SEQUENCES, element_name, ends_like, format_name, run
from gatequant._results import Array, DualAxis, ScaledRows

Activation: TypeAlias = Literal["silu", "gelu_tanh", "gelu", "relu2"]
Gate: TypeAlias = Literal["left", "right", "interleaved"]
Axes: TypeAlias = Literal["both", "row", "col"]
ScaleRule: TypeAlias = Literal["rceil", "floor", "ceil", "even", "search"]
Rounding: TypeAlias = Literal["rint", "floor", "round", "stochastic"]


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
        raise ValueError(f"clamp_value is {clamp_value}, but constrain is left out: pass True, or False")
    gates, up = halves(x) if isinstance(x, SEQUENCES) else (x, None)
    arguments = (gates, scale, constrain, clamp_value, approximate, up)
    result: Array = run("gate_gelu_quant", arguments, None if out is None else [out])
    return result if out is None else out


def swiglu_mx_quant_with_dual_axis(
    x: Array | tuple[Array, Array],
    group_index: Array | Sequence[int] | None = None,
    *,
    activate_left: bool = True,
    round_mode: Literal["rint", "floor", "round"] = "rint",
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
    gates, up = halves(x) if isinstance(x, SEQUENCES) else (x, None)
    if type(dst_type) is not int:
        dst_type = _dst_type_number(dst_type)
    if isinstance(group_index, SEQUENCES):
        group_index = ends_like(group_index, gates)
    arguments = (gates, group_index, activate_left, round_mode, scale_alg, dst_type, max_dtype_value, up)
    return DualAxis(*_run_several("swiglu_mx_quant_with_dual_axis", arguments, out))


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
    gates, up = halves(x) if isinstance(x, SEQUENCES) else (x, None)
    arguments = (gates, activation, gate, alpha, limit, up_bias, row_weight, element_name(fmt), block, smooth, up)
    return ScaledRows(*_run_several("glu_quant", arguments, out))


def quant(
    v: Array,
    *,
    fmt: object = "int8",
    block: int | None = None,
    smooth: Array | None = None,
    out: Sequence[Array] | None = None,
) -> ScaledRows[Array]:
    """`glu_quant` with no activation."""
    return ScaledRows(*_run_several("quant", (v, element_name(fmt), block, smooth), out))


def halves(x: Sequence[Any]) -> Sequence[Any]:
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


def _run_several(operator: str, arguments: tuple[Any, ...], out: Sequence[Any] | None) -> Any:
    if out is None:
        return run(operator, arguments, None)
    if not isinstance(out, SEQUENCES):
        raise TypeError(f"out is of type {type(out).__name__}, but must be a tuple of the call's outputs")
    run(operator, arguments, list(out))
    return out
