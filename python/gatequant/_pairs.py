"""Runs an MX operator, and makes an MxPair of its outputs."""

import math
from typing import Any

from numpy import integer, ndarray

from gatequant._describe import mx_places
from gatequant._hosts import ends_like, is_exporting, run
from gatequant._results import MxPair, MxTensor

# With object.__new__, quicker than calling the class.
_fill: Any = MxTensor.__init__


def recipe_arguments(square: bool, hadamard: bool, amax: Any, seed: Any) -> tuple[Any, ...]:
    """The operators take a word or a number in one argument, and an array in another. Defaults are left out."""
    if not (square or hadamard) and seed is None and type(amax) is str and amax == "tensor":
        return ()
    scope, given = (amax, None) if isinstance(amax, str) else ("tensor", amax)
    arguments = (square or False, hadamard or False, scope, given)
    if isinstance(seed, (int, integer)):
        if not -(2**63) <= seed < 2**64:
            raise ValueError(f"seed is {seed}, but must fit in 64 bits")
        return *arguments, None, int(seed) - 2**64 if seed >= 2**63 else seed  # the same 64 bits
    return *arguments, seed


def _arrays_of(pair: MxPair[Any], has_row: bool, has_col: bool, padded: bool, two_level: bool) -> list[Any]:
    """A pair's memory, in the order of the roles."""
    if not isinstance(pair, MxPair):
        raise TypeError(f"out is of type {type(pair).__name__}, but must be an MxPair")
    row, col = pair.row, pair.col
    if (row is None) == has_row or (col is None) == has_col:
        raise ValueError("out has other sides than axes asks for")
    arrays = [] if row is None else [row.data, row.scales]
    if col is not None:
        if padded and col.group_ends is None:
            raise ValueError("out.col.group_ends is None, but must be memory for the gemm layout's padded ends")
        arrays += (col.data, col.scales, col.group_ends) if padded else (col.data, col.scales)
    if pair.row_weight_grad is not None:
        arrays.append(pair.row_weight_grad)
    if two_level:
        for name, side in (("row", row), ("col", col)):
            if side is None:
                continue
            if side.amax is None or side.global_scale is None:
                missing = "amax" if side.amax is None else "global_scale"
                raise ValueError(f"out.{name}.{missing} is None, but nvfp4 needs float32 memory for it")
            arrays += (side.amax, side.global_scale)
    return arrays


def _write_description(side: MxTensor[Any], *fields: Any) -> None:
    """An exported program can write to its arguments' tensors, and change nothing else of them."""
    now = MxTensor(*fields)
    for name in MxTensor.__match_args__:
        old, new = getattr(side, name), getattr(now, name)
        if getattr(old, "shape", old) != getattr(new, "shape", new):
            raise ValueError(f"out has another {name} than this call's result, which an exported program cannot change")
        if hasattr(new, "shape") and old is not new:
            old.copy_(new)


def run_mx(
    operator: str,
    source: tuple[Any, ...],
    options: tuple[Any, ...],
    given_ends: Any,
    appended: tuple[Any, ...],
    recipe: tuple[Any, ...],
    out: MxPair[Any] | None,
) -> MxPair[Any]:
    """The arguments come in the schema's order. This runs in every small call, so it is written for few steps."""
    fmt, axes, _, _, layout = options
    first, ends = source[0], None  # torch 2.11 cannot export a parameter's own None
    if given_ends is not None:
        ends = given_ends if type(given_ends) is type(first) else ends_like(given_ends, first)
    arguments = source + options + (ends,) + appended + recipe
    backward = operator == "glu_backward_mx_quant"
    places = mx_places(operator, fmt, axes, layout, ends is not None, backward and source[-1] is not None)
    row_data, row_scales, col_data, col_scales, padded, weight_grad, row_amax, row_global, col_amax, col_global = places
    on_numpy, fill = isinstance(first, ndarray), _fill
    if out is None:
        arrays, out = run(operator, arguments, None), object.__new__(MxPair)
        out.row = object.__new__(MxTensor) if row_data >= 0 else None
        out.col = object.__new__(MxTensor) if col_data >= 0 else None
        out.row_weight_grad = arrays[weight_grad] if weight_grad >= 0 else None
    else:
        arrays = _arrays_of(out, row_data >= 0, col_data >= 0, padded >= 0, row_amax != col_amax)
        run(operator, arguments, arrays)
        if not on_numpy and is_exporting():
            fill = _write_description

    if ends is not None and ends is given_ends:  # the caller may go on to change them
        ends = ends.copy() if on_numpy else ends.clone()
    sizes = first.shape  # slicing a torch.Size is slow
    halved = operator == "glu_mx_quant" and appended[0] is None
    cols = sizes[-1] * 2 if backward else sizes[-1] // 2 if halved else sizes[-1]
    shape = (sizes[0] if len(sizes) == 2 else math.prod(sizes[:-1]), cols)
    square, hadamard, scope = recipe[:3] if recipe else (False, False, "tensor")
    if recipe and recipe[3] is not None and arrays[max(row_amax, col_amax)].shape[0] != 1:
        scope = "group"  # a given amax says so by its length
    unused = appended[-1]
    # `out` is described anew, since its memory may now hold other groups, or another format of the same size.
    if row_data >= 0:
        amax, scale = (arrays[row_amax], arrays[row_global]) if row_amax >= 0 else (None, None)
        data, scales = arrays[row_data], arrays[row_scales]
        fill(out.row, data, scales, shape, fmt, "row", layout, ends, None, unused, amax, scale, scope, square, False)
    if col_data >= 0:
        amax, scale = (arrays[col_amax], arrays[col_global]) if col_amax >= 0 else (None, None)
        data, scales = arrays[col_data], arrays[col_scales]
        ends, own = (arrays[padded], ends) if padded >= 0 else (ends, None)
        fill(out.col, data, scales, shape, fmt, "col", layout, ends, own, unused, amax, scale, scope, square, hadamard)
    return out
