"""Sends a call to NumPy or torch, whichever its first argument belongs to."""

from typing import Any

import numpy as np
from numpy import ndarray

from gatequant._native import operators

# Imported now, not at the first call, so that a saved graph finds torch.ops.gatequant.
try:
    from gatequant import _torch
except ImportError as error:
    WHY_NO_TORCH = f" (torch tensors cannot be used: {error})"
else:
    WHY_NO_TORCH = ""

SEQUENCES = (list, tuple, range)
_ELEMENT_OF_DTYPE = {
    "float8_e5m2": "e5m2",
    "float8_e4m3fn": "e4m3",
    "float6_e2m3fn": "e2m3",
    "float6_e3m2fn": "e3m2",
    "float4_e2m1fn": "e2m1",
    "float4_e2m1fn_x2": "e2m1",
}
_FORMAT_OF_NAME = _ELEMENT_OF_DTYPE | {"mxfp8": "e4m3", "mxfp6": "e2m3", "mxfp4": "e2m1"}
_MATRICES_ONLY = ("swiglu_mx_quant_with_dual_axis", "mx_dequantize")


def run(operator: str, arguments: tuple[Any, ...], out: list[Any] | None) -> Any:
    """Returns the operator's new output, or sequence of outputs; with `out`, fills those instead."""
    first = arguments[0]
    try:
        if isinstance(first, ndarray):
            return operators[operator].run_on_numpy(arguments, out)
        if not WHY_NO_TORCH and isinstance(first, _torch.Tensor):
            return _torch.run(operator, arguments, out)
    except ValueError as error:
        if first.ndim == 0 and operator not in _MATRICES_ONLY:  # the library sees only folded matrices
            error.args = (str(error).replace("but must have 2", "but must have at least 1"),)
        raise
    raise TypeError(
        f"the first argument of {operator} is of type {type(first).__name__}, "
        f"but must be a torch tensor or a NumPy array{WHY_NO_TORCH}"
    )


def ends_like(ends: Any, matrix: Any) -> Any:
    """Group ends given as a list become an array of the matrix's kind."""
    if not isinstance(ends, SEQUENCES):
        return ends
    if not WHY_NO_TORCH and isinstance(matrix, _torch.Tensor):
        return _torch.torch.tensor(ends, dtype=None if ends else _torch.torch.int64, device=matrix.device)
    return np.array(ends, None if ends else np.int64)


def is_exporting() -> bool:
    return not WHY_NO_TORCH and _torch.is_exporting()


def dtype_name(dtype: object) -> str:
    """The name of a torch dtype, a NumPy dtype or a NumPy scalar type."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def format_name(fmt: object) -> str:
    name = fmt if isinstance(fmt, str) else dtype_name(fmt)
    return _FORMAT_OF_NAME.get(name, name)


def element_name(fmt: object) -> str:
    """For calls with float32 scales, which an MX format's name would misdescribe."""
    name = fmt if isinstance(fmt, str) else dtype_name(fmt)
    return _ELEMENT_OF_DTYPE.get(name, name)


def moved(array: Any, device: object) -> Any:
    if WHY_NO_TORCH or not isinstance(array, _torch.Tensor):
        raise TypeError(f"the result holds a {type(array).__name__}, but only torch tensors move between devices")
    torch, target = _torch.torch, _torch.torch.device(device)  # type: ignore[call-overload]
    packed = array.dtype == torch.float4_e2m1fn_x2  # which torch cannot always copy
    return array.view(torch.uint8).to(target).view(array.dtype) if packed else array.to(target)
