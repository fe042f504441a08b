"""DTensor rules for torch.ops.gatequant. The package's functions import this when they first need it.

A split that keeps blocks whole runs on each rank's shard with no communication, but for NVFP4's measured amax.
Along a mesh dimension with any other placement the inputs are replicated first.
Either way the result is that of one process.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch._ops import OpOverload
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from gatequant import _autograd, _library
from gatequant._describe import Description, describe

__all__ = ["paired_columns"]

_MATRICES = ("x", "v", "data")
_PER_ROW = (*_MATRICES, "up", "grad", "row_weight")
_GROUP_ENDS = ("group_ends", "group_index")
_PER_COLUMN = ("scale", "smooth")
_AMAXES = ("amax", "global_scale", "row_amax", "row_global_scale", "col_amax", "col_global_scale")


def paired_columns(dim: int = 1) -> Placement:
    """The placement that gives each rank a slice of the left half of `x` and the same slice of the right.

    `dim` is the index of the last dimension. For interleaved gates, use Shard(dim).
    """
    return _StridedShard(dim, split_factor=2)


class _Split(Enum):
    NONE = auto()
    ROWS = auto()
    COLUMNS = auto()


@dataclass(frozen=True)
class _Call:
    options: dict[str, Any]
    whole: Description

    @property
    def matrix(self) -> DTensor:
        matrix: DTensor = next(self.options[name] for name in _MATRICES if name in self.options)
        return matrix

    @property
    def halved(self) -> bool:
        """Whether a matrix of both gate and up has them side by side."""
        return "x" in self.options and self.options.get("gate") != "interleaved"

    @property
    def amax_follows_rows(self) -> bool:
        """Whether NVFP4 has an amax for each row or group, and not one for the matrix."""
        given = self.options.get("amax", self.options.get("global_scale"))
        scope = self.options.get("amax_scope")
        grouped = scope == "group" if given is None else given.numel() > 1
        return scope == "row" or (grouped and self.options.get("group_ends") is not None)

    def shares_amax(self, split: _Split) -> bool:
        """Whether the ranks of a split must agree on an amax that they measure."""
        measures = self.options.get("fmt") == "nvfp4" and self.options.get("amax", "dequantizes") is None
        return measures and (split is _Split.COLUMNS or (split is _Split.ROWS and not self.amax_follows_rows))

    def can_share_amax(self, split: _Split) -> bool:
        """The Hadamard transform takes no given amax, and measuring stores pairs of columns."""
        return not self.shares_amax(split) or not (self.options["hadamard"] or self.whole.columns % 2)

    def columns_of(self, matrix: DTensor) -> Placement:
        halved = self.halved and matrix is self.options["x"] and self.options["up"] is None
        return paired_columns(matrix.ndim - 1) if halved else Shard(matrix.ndim - 1)

    def can_split_rows(self, mesh_dim: int, parts: int) -> bool:
        unit, ends = self.whole.row_unit, self.options.get("group_ends", self.options.get("group_index"))
        by_row = [(name, self.options[name]) for name in _PER_ROW if self.options.get(name) is not None]
        if ends is not None:
            if ends.placements[mesh_dim] != Shard(0) or ends.numel() % parts:
                return False
        elif unit == 1 and all(tensor.ndim == 1 + (name != "row_weight") for name, tensor in by_row):
            return True  # even in unequal parts
        return unit > 0 and self.matrix.shape[0] % parts == 0 and self.whole.rows % (parts * unit) == 0

    def can_split_columns(self, parts: int) -> bool:
        unit = self.whole.column_unit
        sums_over_columns = any(output.role == "row_weight_grad" for output in self.whole.outputs)
        # A rank's two halves of a gradient lie apart in the whole, and random bits go by place.
        if "grad" in self.options and self.halved and self.options["rounding"] == "stochastic":
            return False
        return unit > 0 and not sums_over_columns and self.whole.columns % (parts * unit) == 0

    def splits(self) -> list[_Split]:
        """One for each mesh dimension."""
        matrix, splits, row_parts = self.matrix, list[_Split](), 1
        for mesh_dim, placement in enumerate(matrix.placements):
            parts = matrix.device_mesh.size(mesh_dim)
            by_rows = matrix.ndim > 1 and placement == Shard(0) and self.can_share_amax(_Split.ROWS)
            by_columns = placement == self.columns_of(matrix) and _Split.COLUMNS not in splits
            by_columns = by_columns and self.can_share_amax(_Split.COLUMNS)
            if by_rows and self.can_split_rows(mesh_dim, row_parts * parts):
                row_parts *= parts
                splits.append(_Split.ROWS)
            else:
                splits.append(_Split.COLUMNS if by_columns and self.can_split_columns(parts) else _Split.NONE)
        return splits

    def input_placement(self, name: str, split: _Split) -> Placement:
        if name == "seed" or name in _AMAXES:
            return Shard(0) if split is _Split.ROWS and name != "seed" and self.amax_follows_rows else Replicate()
        if split is _Split.ROWS and name not in _PER_COLUMN:
            return Shard(0)
        if split is _Split.COLUMNS and name not in (*_GROUP_ENDS, "row_weight"):
            if name in _PER_COLUMN or (name == "scales" and self.whole.swizzled):
                return Shard(0)
            return Shard(1) if name == "scales" else self.columns_of(self.options[name])
        return Replicate()

    def output_placement(self, role: str, split: _Split) -> Placement:
        if role in _AMAXES or role == "like_v":
            return self.input_placement("v" if role == "like_v" else role, split)
        if split is not _Split.COLUMNS:
            return Shard(0) if split is _Split.ROWS else Replicate()
        dim = 0 if self.whole.swizzled and role in ("row_scales", "col_scales") else 1
        return paired_columns(dim) if "grad" in self.options and self.halved else Shard(dim)


def _local_ends(ends: torch.Tensor, matrix: DTensor, splits: list[_Split], rows: int) -> torch.Tensor:
    """A rank's own experts' ends, counted from its first row."""
    mesh, part, parts = matrix.device_mesh, 0, 1
    for mesh_dim, split in enumerate(splits):
        if split is _Split.ROWS:
            part = part * mesh.size(mesh_dim) + mesh.get_local_rank(mesh_dim)
            parts *= mesh.size(mesh_dim)
    ends = ends - part * (rows // parts)
    if part < parts - 1:
        message = "group ends are sharded, but this rank's last group does not end at its last row"
        torch._assert_async(ends[-1] == rows // parts, message)
    return ends


def _place_in_whole(call: _Call, splits: list[_Split]) -> tuple[int, int]:
    """The first row and column of this rank's part."""
    matrix, mesh = call.matrix, call.matrix.device_mesh
    start, size, first_col = 0, matrix.shape[0], 0
    for mesh_dim, split in enumerate(splits):
        part, parts = mesh.get_local_rank(mesh_dim), mesh.size(mesh_dim)
        if split is _Split.ROWS:  # as torch.chunk divides them
            chunk = -(-size // parts)
            start, size = start + part * chunk, max(0, min(chunk, size - part * chunk))
        elif split is _Split.COLUMNS:
            first_col = part * (call.whole.columns // parts) * (2 if "grad" in call.options else 1)
    return start * math.prod(matrix.shape[1:-1]), first_col


def _shared_amax(operator: str, local: dict[str, Any], call: _Call, splits: list[_Split]) -> torch.Tensor:
    """Quantizes this rank's part in the cheapest way to measure it, and takes the largest over the ranks."""
    operator = "mx_quant" if operator == "fake_quant" else operator
    cheapest = {"axes": "row", "layout": "plain", "scale_rule": None, "rounding": "rint", "square": False}
    arguments = {name: value for name, value in local.items() if name not in ("axis", "seed", "seed_value")} | cheapest
    roles = [output.role for output in describe(operator, arguments).outputs]
    amax = _library.OPERATORS[operator](**arguments)[roles.index("row_amax")]
    parts = [Partial("max") if call.shares_amax(split) else Replicate() for split in splits]
    whole: torch.Tensor = DTensor.from_local(amax, call.matrix.device_mesh, parts).full_tensor()
    return whole


def _run(_: type, op: OpOverload, types: object, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    arguments = _library.named_arguments(op, args, kwargs or {})
    if "out" in arguments:
        raise TypeError("out is given, but cannot be used with DTensors")
    call = _Call(arguments, describe(op._opname, arguments))
    tensors: dict[str, Any] = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            raise TypeError(f"{name} is a plain tensor, but must be a DTensor like the others")
    mesh, splits = call.matrix.device_mesh, call.splits()

    local = dict(arguments)
    for name, tensor in tensors.items():
        if tensor.device_mesh != mesh:
            raise ValueError(f"{name} is on {tensor.device_mesh}, but all tensors must be on one mesh: {mesh}")
        local[name] = tensor.redistribute(mesh, [call.input_placement(name, split) for split in splits]).to_local()
        if name in _GROUP_ENDS and _Split.ROWS in splits:
            local[name] = _local_ends(local[name], call.matrix, splits, call.whole.rows)
    if "rows" in arguments:
        if _Split.ROWS in splits:
            local["rows"] = local["data"].shape[0]
        if _Split.COLUMNS in splits:
            local["cols"] //= mesh.size(splits.index(_Split.COLUMNS))
    if arguments.get("rounding") == "stochastic":
        first_row, first_col = _place_in_whole(call, splits)
        local["first_row"], local["first_col"] = local["first_row"] + first_row, local["first_col"] + first_col
    if any(map(call.shares_amax, splits)):
        local["amax"] = _shared_amax(op._opname, local, call, splits)

    results = op(*local.values())
    outputs = [
        DTensor.from_local(
            result,
            mesh,
            [call.output_placement(role, split) for split in splits],
            shape=torch.Size(sizes),
            stride=tuple(make_contiguous_strides_for(sizes, row_major=not column_major)),
        )
        for result, (role, _, sizes, column_major) in zip(
            [results] if isinstance(results, torch.Tensor) else results, call.whole.outputs, strict=True
        )
    ]
    return _library.as_returned(op, outputs)


def _refuse_gradient(_: type, op: OpOverload, types: object, args: tuple[Any, ...], kwargs: object) -> DTensor:
    grads, like = args
    zeros = op([grad.to_local() for grad in grads], like.to_local())
    return DTensor.from_local(zeros, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


_autograd.refuse_gradient.register_torch_dispatch(DTensor, _refuse_gradient)
# Not register_sharding: that cannot count a rank's group ends from its own first row.
for _op in (*_library.OPERATORS.values(), *_library.OPERATORS_INTO.values()):
    torch.library.register_torch_dispatch(_op, DTensor, _run)
