"""What the operators return."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from gatequant._describe import mx_roles
from gatequant._hosts import dtype_name, format_name, run

if TYPE_CHECKING:
    import numpy as np
    import torch

Array = TypeVar("Array", "torch.Tensor", "np.ndarray[Any, Any]")
Layout: TypeAlias = Literal["plain", "paired", "gemm"]


class DualAxis(NamedTuple, Generic[Array]):
    """Data and scales for blocks along each row (1) and down each column (2)."""

    y1: Array
    mx_scale1: Array
    y2: Array
    mx_scale2: Array


class ScaledRows(NamedTuple, Generic[Array]):
    """INT8 or FP8 data, and the float32 scales that it is to be multiplied by."""

    data: Array
    scales: Array


@dataclass(slots=True, eq=False)
class MxTensor(Generic[Array]):
    """A matrix in MX blocks along one axis."""

    data: Array
    scales: Array
    shape: tuple[int, int]
    """Rows and columns of the matrix that was quantized."""
    fmt: str = "e4m3"
    axis: Literal["row", "col"] = "row"
    layout: Layout = "plain"
    group_ends: Array | None = None
    """Each group's end row in `data`."""
    unpadded_ends: Array | None = None
    """Each group's end row in the matrix, where `data` is padded: on the gemm layout's column side."""
    allow_unused_rows: bool = False
    """Whether the last group may end before the last row."""

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """What 0.1.0 saved has no `allow_unused_rows`, and its groups could stop short."""
        fields = {"allow_unused_rows": state[1]["group_ends"] is not None} | state[1]
        MxTensor.__init__(self, **fields)

    def _matrix(self) -> tuple[int, int]:
        if len(self.shape) != 2:
            raise ValueError(f"shape is {tuple(self.shape)}, but must be rows and columns: fold the leading dimensions")
        return self.shape

    def dequantize(self, dtype: object = "float32", *, out: Array | None = None) -> Array:
        """The unpadded matrix, as float32, float16 or bfloat16. `dtype` is a dtype or its name."""
        rows, cols = self._matrix()
        fmt, axis, layout = format_name(self.fmt), self.axis, self.layout
        ends = self.group_ends if self.unpadded_ends is None else self.unpadded_ends
        unsure = ends is not None and self.unpadded_ends is None and axis == "col"
        if unsure and "padded_ends" in mx_roles("mx_quant", fmt, axis, layout, True, False):
            raise ValueError(f"unpadded_ends is None, but the {layout} layout's column side needs it beside group_ends")
        allowed = self.allow_unused_rows
        arguments = (self.data, self.scales, rows, cols, fmt, axis, layout, ends, dtype_name(dtype), allowed)
        result: Array = run("mx_dequantize", arguments, None if out is None else [out])
        return result if out is None else out

    def to_torchao(self, dtype: "torch.dtype | None" = None) -> "torch.Tensor":
        """torchao's MXTensor, standing for a matrix of `dtype` (bfloat16 by default).

        The row side becomes [M, N], and the column side its transpose, [N, M], since torchao's blocks
        lie along the last dimension. docs/torch.md says when memory is shared.
        """
        from gatequant._torchao import convert

        return convert(self, self._matrix(), format_name(self.fmt), dtype)


@dataclass(slots=True, eq=False)
class MxPair(Generic[Array]):
    """The sides that `axes` asked for. Unpacks as `row, col = pair`."""

    row: MxTensor[Array] | None
    col: MxTensor[Array] | None
    row_weight_grad: Array | None = None
    """float32 [M], from the backward call with a `row_weight`."""

    def __iter__(self) -> Iterator[MxTensor[Array] | None]:
        return iter((self.row, self.col))
