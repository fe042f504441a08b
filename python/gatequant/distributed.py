"""DTensor rules for torch.ops.gatequant. The package's functions import this when they first need it.

A split that keeps blocks whole runs on each rank's shard with no communication. Along a mesh dimension with
any other placement the inputs are replicated first. Either way the result is that of one process.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import torch
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from gatequant import _fake, _torch

if TYPE_CHECKING:
    from torch._ops import OpOverload

__all__ = ["paired_columns"]

# What a shard's length must be a multiple of, so that its scales are a slice of the whole matrix's.
_UNIT_OF_LAYOUT = {"plain": 32, "paired": 64, "gemm": 128}
_MATRICES = ("x", "v", "data")
_GROUP_ENDS = ("group_ends", "group_index")
_PER_COLUMN = ("scale", "smooth")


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
    operator: str
    options: dict[str, Any]

    @property
    def matrix(self) -> DTensor:
        matrix: DTensor = next(self.options[name] for name in _MATRICES if name in self.options)
        return matrix

    @property
    def ends(self) -> DTensor | None:
        return self.options.get("group_ends")

    @property
    def axes(self) -> str:
        return str(self.options.get("axes", self.options.get("axis")))

    @property
    def size(self) -> tuple[int, int]:
        """Rows, and columns or gate and up pairs."""
        if self.operator == "mx_dequantize":
            return self.options["rows"], self.options["cols"]
        *leading, width = self.matrix.shape
        return math.prod(leading), width // 2 if "x" in self.options else width

    def columns_of(self, matrix: DTensor) -> Placement:
        halves = matrix is self.options.get("x") and self.options.get("gate") != "interleaved"
        return paired_columns(matrix.ndim - 1) if halves else Shard(matrix.ndim - 1)

    def unit(self, split: _Split) -> int | None:
        """What a shard's length must be a multiple of, or None if no length will do."""
        if self.operator == "gate_gelu_quant":
            return 1
        if self.operator == "glu_quant":
            return 1 if split is _Split.ROWS else self.options["block"] or None
        layout = self.options["layout"]
        crosses_blocks = self.axes != ("row" if split is _Split.ROWS else "col")
        if layout == "gemm":
            return None if crosses_blocks or self.ends is not None else _UNIT_OF_LAYOUT[layout]
        if crosses_blocks:
            return _UNIT_OF_LAYOUT[layout]
        return 1 if split is _Split.ROWS else 2  # FP4 packs two columns to a byte

    def can_split_rows(self, mesh_dim: int, parts: int) -> bool:
        unit = self.unit(_Split.ROWS)
        if self.ends is not None:
            if self.ends.placements[mesh_dim] != Shard(0) or self.ends.numel() % parts:
                return False
        elif unit == 1 and all(t.ndim == 1 + (name != "row_weight") for name, t in self.by_row()):
            return True  # even in unequal parts
        return unit is not None and self.matrix.shape[0] % parts == 0 and self.size[0] % (parts * unit) == 0

    def by_row(self) -> list[tuple[str, DTensor]]:
        names = (*_MATRICES, "grad", "row_weight")
        return [(name, self.options[name]) for name in names if self.options.get(name) is not None]

    def can_split_columns(self, parts: int) -> bool:
        unit = self.unit(_Split.COLUMNS)
        sums_over_columns = "grad" in self.options and self.options["row_weight"] is not None
        return unit is not None and not sums_over_columns and self.size[1] % (parts * unit) == 0

    def splits(self) -> list[_Split]:
        """One for each mesh dimension."""
        matrix, splits, row_parts = self.matrix, list[_Split](), 1
        for mesh_dim, placement in enumerate(matrix.placements):
            parts = matrix.device_mesh.size(mesh_dim)
            by_rows = matrix.ndim > 1 and placement == Shard(0)
            by_columns = placement == self.columns_of(matrix) and _Split.COLUMNS not in splits
            if by_rows and self.can_split_rows(mesh_dim, row_parts * parts):
                row_parts *= parts
                splits.append(_Split.ROWS)
            else:
                splits.append(_Split.COLUMNS if by_columns and self.can_split_columns(parts) else _Split.NONE)
        return splits

    def input_placement(self, name: str, split: _Split) -> Placement:
        if split is _Split.ROWS and name not in _PER_COLUMN:
            return Shard(0)
        if split is _Split.COLUMNS and name not in (*_GROUP_ENDS, "row_weight"):
            swizzled = name == "scales" and self.options["layout"] == "gemm"
            if swizzled or name in _PER_COLUMN:
                return Shard(0)
            return Shard(1) if name == "scales" else self.columns_of(self.options[name])
        return Replicate()

    def output_placement(self, output: torch.Tensor, split: _Split) -> Placement:
        if split is not _Split.COLUMNS:
            return Shard(0) if split is _Split.ROWS else Replicate()
        swizzled = output.dtype == torch.float8_e8m0fnu and self.options["layout"] == "gemm"
        if self.operator == "glu_backward_mx_quant" and self.options["gate"] != "interleaved":
            return paired_columns(0 if swizzled else 1)
        return Shard(0 if swizzled else 1)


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


def _run(_: type, op: "OpOverload", types: object, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    arguments = _fake.named_arguments(op, args, kwargs or {})
    if "out" in arguments:
        raise TypeError("out is given, but cannot be used with DTensors")
    shapes = _fake.output_shapes(op._opname, arguments)
    call = _Call(op._opname, _fake.as_general_call(op._opname, arguments))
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
            local[name] = _local_ends(local[name], call.matrix, splits, call.size[0])
    if call.operator == "mx_dequantize":
        if _Split.ROWS in splits:
            local["rows"] = local["data"].shape[0]
        if _Split.COLUMNS in splits:
            local["cols"] //= mesh.size(splits.index(_Split.COLUMNS))

    results = op(*local.values())
    outputs = [
        DTensor.from_local(
            result,
            mesh,
            [call.output_placement(result, split) for split in splits],
            shape=torch.Size(sizes),
            stride=tuple(make_contiguous_strides_for(sizes, row_major=not column_major)),
        )
        for result, (_, sizes, column_major) in zip(
            [results] if isinstance(results, torch.Tensor) else results, shapes, strict=True
        )
    ]
    return _fake.as_returned(op, outputs)


# Not register_sharding: that cannot count a rank's group ends from its own first row.
for _op in (*_torch.OPERATORS.values(), *_torch.OPERATORS_INTO.values()):
    torch.library.register_torch_dispatch(_op, DTensor, _run)
