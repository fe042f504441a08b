"""What the operators return."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, SupportsIndex, TypeAlias, TypeVar

from gatequant._hosts import dtype_name, format_name, moved, run

if TYPE_CHECKING:
    import numpy as np
    import torch

Array = TypeVar("Array", "torch.Tensor", "np.ndarray[Any, Any]")
_Result = TypeVar("_Result")
AmaxScope: TypeAlias = Literal["tensor", "group", "row"]
Layout: TypeAlias = Literal["plain", "paired", "gemm"]


def _reduce(result: Any, protocol: SupportsIndex) -> tuple[type, tuple[Any, ...]]:
    """A result is saved without its history, since torch cannot load 8-bit floats that require grad."""
    fields = (getattr(result, name) for name in result.__match_args__)
    return type(result), tuple(field.detach() if getattr(field, "requires_grad", False) else field for field in fields)


def _copy(result: Any) -> Any:
    """Keeps the history, which copy.copy would drop by way of _reduce."""
    return type(result)(*(getattr(result, name) for name in result.__match_args__))


def _deepcopy(result: Any, memo: dict[int, Any]) -> Any:
    """A backward pass through the copy raises, as it does through the original."""
    fields = [getattr(result, name) for name in result.__match_args__]
    for field in fields:
        if getattr(field, "grad_fn", None) is not None and id(field) not in memo:
            from gatequant._autograd import tied_copy

            memo[id(field)] = tied_copy(field, memo)
    return type(result)(*deepcopy(fields, memo))


def _to(result: _Result, device: object) -> _Result:
    fields = [getattr(result, name) for name in result.__match_args__]  # type: ignore[attr-defined]
    for index, field in enumerate(fields):
        if isinstance(field, MxTensor):
            fields[index] = field.to(device)
        elif hasattr(field, "device"):
            fields[index] = moved(field, device)
    return type(result)(*fields)


class DualAxis(NamedTuple, Generic[Array]):
    """Data and scales for blocks along each row (1) and down each column (2)."""

    y1: Array
    mx_scale1: Array
    y2: Array
    mx_scale2: Array

    def to(self: Any, device: object) -> Any:
        """The same on a torch device."""
        return _to(self, device)


class ScaledRows(NamedTuple, Generic[Array]):
    """INT8 or FP8 data, and the float32 scales that it is to be multiplied by."""

    data: Array
    scales: Array

    def to(self: Any, device: object) -> Any:
        """The same on a torch device."""
        return _to(self, device)


def _not_a_matrix(shape: tuple[int, ...]) -> ValueError:
    return ValueError(f"shape is {tuple(shape)}, but must be rows and columns: fold the leading dimensions")


@dataclass(slots=True, eq=False)
class MxTensor(Generic[Array]):
    """A matrix in blocks along one axis."""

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
    amax: Array | None = None
    """NVFP4's largest magnitude: float32, with one entry for the matrix, for each group or for each row."""
    global_scale: Array | None = None
    """What NVFP4's block scales are multiplied by, with an entry for each of `amax`."""
    amax_scope: AmaxScope = "tensor"
    square: bool = False
    hadamard: bool = False
    """Whether `data` holds the transformed values. `dequantize` undoes that."""

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """Opens what 0.1.0 saved, whose groups could stop short with no option."""
        MxTensor.__init__(self, **state[1])
        ends = self.group_ends if self.unpadded_ends is None else self.unpadded_ends
        self.allow_unused_rows = ends is not None and (str(ends.device) != "cpu" or int(ends[-1]) < self.shape[0])

    def dequantize(self, dtype: object = "float32", *, out: Array | None = None) -> Array:
        """The unpadded matrix, as float32, float16 or bfloat16. `dtype` is a dtype or its name."""
        if len(shape := self.shape) != 2:
            raise _not_a_matrix(shape)
        fmt, axis, layout, ends = format_name(self.fmt), self.axis, self.layout, self.unpadded_ends
        if ends is None and (ends := self.group_ends) is not None and axis == "col" and layout == "gemm":
            raise ValueError("unpadded_ends is None, but the gemm layout's column side needs it beside group_ends")
        name = dtype if isinstance(dtype, str) else dtype_name(dtype)
        arguments: tuple[object, ...]
        arguments = (self.data, self.scales, shape[0], shape[1], fmt, axis, layout, ends, name, self.allow_unused_rows)
        if self.global_scale is not None or self.square or self.hadamard:
            arguments += (self.square, self.hadamard, self.amax_scope, self.global_scale)
        result: Array = run("mx_dequantize", arguments, None if out is None else [out])
        return result if out is None else out

    def to(self, device: object) -> "MxTensor[Array]":
        """The same on a torch device."""
        return _to(self, device)

    def to_torchao(self, dtype: "torch.dtype | None" = None) -> "torch.Tensor":
        """torchao's MXTensor, NVFP4Tensor or Float8Tensor, standing for a matrix of `dtype` (bfloat16 by default).

        The row side becomes [M, N], and the column side its transpose, [N, M], since torchao's blocks
        lie along the last dimension. docs/torch.md says when memory is shared.
        """
        from gatequant._torchao import convert

        if len(self.shape) != 2:
            raise _not_a_matrix(self.shape)
        return convert(self, format_name(self.fmt), dtype)


@dataclass(slots=True, eq=False)
class MxPair(Generic[Array]):
    """The sides that `axes` asked for. Unpacks as `row, col = pair`."""

    row: MxTensor[Array] | None
    col: MxTensor[Array] | None
    row_weight_grad: Array | None = None
    """float32 [M], from the backward call with a `row_weight`."""

    def to(self, device: object) -> "MxPair[Array]":
        """The same on a torch device."""
        return _to(self, device)

    def __iter__(self) -> Iterator[MxTensor[Array] | None]:
        return iter((self.row, self.col))


for _type in (DualAxis, ScaledRows, MxTensor, MxPair):
    _type.__reduce_ex__, _type.__copy__ = _reduce, _copy  # type: ignore[method-assign, union-attr]
    _type.__deepcopy__ = _deepcopy  # type: ignore[union-attr]
