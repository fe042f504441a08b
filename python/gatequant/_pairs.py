"""Runs an MX operator, and makes an MxPair of its outputs."""

import math
from collections.abc import Sequence
from typing import Any

from numpy import integer, ndarray

from gatequant._describe import mx_places
from gatequant._hosts import SEQUENCES, ends_like, is_exporting, run
from gatequant._results import MxPair, MxTensor


def recipe_arguments(square: bool, hadamard: bool, amax: Any, seed: Any) -> tuple[Any, ...]:
    """The operators take a word or a number in one argument, and an array in another."""
    scope, given = (amax, None) if isinstance(amax, str) else ("tensor", amax)
    if seed is None or (hasattr(seed, "ndim") and not isinstance(seed, integer)):
        return square or False, hadamard or False, scope, given, seed
    if isinstance(seed, (int, integer)) and seed >= 2**63:
        seed = int(seed) - 2**64  # the same 64 bits
    return square or False, hadamard or False, scope, given, None, seed


def _arrays_of(pair: MxPair[Any], has_row: bool, has_col: bool, padded: bool, two_level: bool) -> list[Any]:
    """A pair's memory, in the order of the roles."""
    if not isinstance(pair, MxPair):
        raise TypeError(f"out is of type {type(pair).__name__}, but must be an MxPair")
    row, col = pair.row, pair.col
    if (row is None) == has_row or (col is None) == has_col:
        raise ValueError("out has other sides than axes asks for")
    arrays = [] if row is None else [row.data, row.scales]
    if col is not None:
        arrays += (col.data, col.scales, col.group_ends) if padded else (col.data, col.scales)
    if pair.row_weight_grad is not None:
        arrays.append(pair.row_weight_grad)
    if two_level:
        arrays += [array for side in pair if side is not None for array in (side.amax, side.global_scale)]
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
    operator: str, source: Sequence[Any], mx: Sequence[Any], up: Sequence[Any], weighted: bool, out: MxPair[Any] | None
) -> MxPair[Any]:
    """`source` is the arguments before the MX options, and `up` holds that argument if the operator has it."""
    fmt, axes, scale_rule, rounding, layout, given_ends, unused, square, hadamard, amax, seed = mx
    first, ends = source[0], None  # torch 2.11 cannot export a parameter's own None
    if given_ends is not None:
        ends = ends_like(given_ends, first) if isinstance(given_ends, SEQUENCES) else given_ends
    arguments = (*source, fmt, axes, scale_rule, rounding, layout, ends, *up, unused)
    recipe = None
    if square or hadamard or seed is not None or type(amax) is not str or amax != "tensor":
        arguments += (recipe := recipe_arguments(square, hadamard, amax, seed))
    places = mx_places(operator, fmt, axes, layout, ends is not None, weighted)
    row_data, row_scales, col_data, col_scales, padded, weight_grad, row_amax, row_global, col_amax, col_global = places
    two_level = row_amax != col_amax
    if out is None:
        arrays = run(operator, arguments, None)
    else:
        run(operator, arguments, arrays := _arrays_of(out, row_data >= 0, col_data >= 0, padded >= 0, two_level))

    if ends is not None and ends is given_ends:  # the caller may go on to change them
        ends = ends.copy() if isinstance(ends, ndarray) else ends.clone()
    sizes = first.shape  # slicing a torch.Size is slow enough to show in a small call
    cols = sizes[-1] * 2 if operator == "glu_backward_mx_quant" else sizes[-1] // (2 if up and up[0] is None else 1)
    shape = (sizes[0] if len(sizes) == 2 else math.prod(sizes[:-1]), cols)
    row: Any = None
    col: Any = None
    if row_data >= 0:
        row = (arrays[row_data], arrays[row_scales], shape, fmt, "row", layout, ends, None, unused)
    if col_data >= 0:
        stored, unpadded = (arrays[padded], ends) if padded >= 0 else (ends, None)
        col = (arrays[col_data], arrays[col_scales], shape, fmt, "col", layout, stored, unpadded, unused)
    if recipe or two_level:
        scope = recipe[2] if recipe else "tensor"
        nvfp4 = [arrays[place] if place >= 0 else None for place in (row_amax, row_global, col_amax, col_global)]
        row = row and (*row, *nvfp4[:2], scope, bool(square), False)
        col = col and (*col, *nvfp4[2:], scope, bool(square), bool(hadamard))
    if out is None:
        return MxPair(row and MxTensor(*row), col and MxTensor(*col), arrays[weight_grad] if weighted else None)
    # Overwritten memory may now hold other groups, or another format of the same size.
    fill: Any = _write_description if not isinstance(first, ndarray) and is_exporting() else MxTensor.__init__
    if row:
        fill(out.row, *row)
    if col:
        fill(out.col, *col)
    return out
