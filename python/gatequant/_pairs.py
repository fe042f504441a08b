"""Runs an MX operator, and makes an MxPair of its outputs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gatequant._describe import mx_roles
from gatequant._hosts import ends_like, format_name, is_exporting, run
from gatequant._results import MxPair, MxTensor


def _arrays_of(pair: MxPair[Any], roles: tuple[str, ...]) -> list[Any]:
    if not isinstance(pair, MxPair):
        raise TypeError(f"out is of type {type(pair).__name__}, but must be an MxPair")
    row, col = pair.row, pair.col
    held = {} if row is None else {"row_data": row.data, "row_scales": row.scales}
    if col is not None:
        held["col_data"], held["col_scales"] = col.data, col.scales
        if "padded_ends" in roles and col.group_ends is not None:
            held["padded_ends"] = col.group_ends
    if pair.row_weight_grad is not None:
        held["row_weight_grad"] = pair.row_weight_grad
    if tuple(held) != roles:
        raise ValueError(f"out has other sides than this call makes: it holds {list(held)}, not {list(roles)}")
    return list(held.values())


def _redescribe(side: MxTensor[Any], now: MxTensor[Any], exporting: bool) -> None:
    """Overwritten memory may now hold other groups, or another format of the same size."""
    if not exporting:
        side.shape, side.fmt, side.axis, side.layout = now.shape, now.fmt, now.axis, now.layout
        side.group_ends, side.unpadded_ends = now.group_ends, now.unpadded_ends
        side.allow_unused_rows = now.allow_unused_rows
        return
    # An exported program can write to its arguments' tensors, and change nothing else of them.
    for name in ("shape", "fmt", "axis", "layout", "allow_unused_rows", "group_ends", "unpadded_ends"):
        old, new = getattr(side, name), getattr(now, name)
        if getattr(old, "shape", old) != getattr(new, "shape", new):
            raise ValueError(f"out has another {name} than this call's result, which an exported program cannot change")
        if hasattr(new, "shape") and old is not new:
            old.copy_(new)


def run_mx(
    operator: str, source: Sequence[Any], mx: Sequence[Any], up: Sequence[Any], weighted: bool, out: MxPair[Any] | None
) -> MxPair[Any]:
    """`source` is the arguments before the MX options, and `up` holds that argument if the operator has it."""
    fmt, axes, scale_rule, rounding, layout, given_ends, unused = mx
    fmt, first = format_name(fmt), source[0]
    ends = None if given_ends is None else ends_like(given_ends, first)  # torch 2.11 cannot export an argument's None
    roles = mx_roles(operator, fmt, axes, layout, ends is not None, weighted)
    arrays = None if out is None else _arrays_of(out, roles)
    made = run(operator, (*source, fmt, axes, scale_rule, rounding, layout, ends, *up, unused), arrays)
    outputs = dict(zip(roles, arrays or made))  # noqa: B905  (strict would show in a small call)

    if ends is not None and ends is given_ends:  # the caller may go on to change them
        ends = ends.copy() if isinstance(ends, np.ndarray) else ends.clone()
    sizes = first.shape  # slicing a torch.Size would show too
    cols = sizes[-1] * 2 if operator == "glu_backward_mx_quant" else sizes[-1] // (2 if up and up[0] is None else 1)
    shape = (sizes[0] if len(sizes) == 2 else math.prod(sizes[:-1]), cols)
    row = col = None
    if "row_data" in outputs:
        row = MxTensor(outputs["row_data"], outputs["row_scales"], shape, fmt, "row", layout, ends, None, unused)
    if "col_data" in outputs:
        col = MxTensor(outputs["col_data"], outputs["col_scales"], shape, fmt, "col", layout, ends, None, unused)
        if "padded_ends" in outputs:
            col.group_ends, col.unpadded_ends = outputs["padded_ends"], ends
    if out is None:
        return MxPair(row, col, outputs.get("row_weight_grad"))
    exporting = is_exporting()
    if out.row and row:
        _redescribe(out.row, row, exporting)
    if out.col and col:
        _redescribe(out.col, col, exporting)
    return out
