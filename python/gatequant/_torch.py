"""Calls torch.ops.gatequant."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

if torch.__version__ < "2.11.0a0":  # compares as a version
    raise ImportError(f"gatequant needs torch 2.11 or later, not {torch.__version__}")

from torch import _C, Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling, is_exporting

from gatequant._library import NUMBERED, NUMBERED_INTO, OPERATORS, OPERATORS_INTO
from gatequant._native import operators, take_torch_failure

__all__ = ["Tensor", "is_exporting", "run", "torch"]


class _OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """Training loops catch torch's kind."""


def run(operator: str, arguments: tuple[Any, ...], out: list[Tensor] | None) -> Any:
    if is_dynamo_compiling():
        # A float that was worked out in the graph would otherwise keep an old value.
        guard = torch.fx.experimental.symbolic_shapes.guard_scalar
        return _dispatch(operator, [guard(value) if isinstance(value, float) else value for value in arguments], out)
    numbered = operators[operator].numbered(arguments, out or [], is_grad_enabled())
    in_mode = _C._len_torch_dispatch_stack() or _C._is_torch_function_mode_enabled()
    try:
        if numbered is None or in_mode or _C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return _dispatch(operator, arguments, out)
        # Nothing is watching, so the call can go round autograd's kernels, which would double a small call's time.
        if out is None:
            return _C._dispatch_call_boxed(NUMBERED[operator], *numbered)
        _C._dispatch_call_boxed(NUMBERED_INTO[operator], out, *numbered)
        return _C._increment_version(out)
    except RuntimeError as error:
        raise _with_its_kind(error, operator, arguments, out) from None


def _dispatch(operator: str, arguments: Sequence[Any], out: list[Tensor] | None) -> Any:
    if type(arguments[0]) is not Tensor and "torch.distributed.tensor" in sys.modules:
        import gatequant.distributed  # noqa: F401  (registers the DTensor rules; slow to import)
    return OPERATORS[operator](*arguments) if out is None else OPERATORS_INTO[operator](out, *arguments)


def _with_its_kind(error: RuntimeError, operator: str, arguments: Sequence[Any], out: list[Tensor] | None) -> Exception:
    """torch reports a refused call, and an argument that does not fit the schema, as a RuntimeError."""
    if failure := take_torch_failure():
        return _OutOfMemoryError(str(failure)) if isinstance(failure, MemoryError) else failure
    try:
        _C._check_schema_allow_fake_script_object(OPERATORS_INTO[operator]._schema, out or [], *arguments)
    except RuntimeError:
        return TypeError(str(error).splitlines()[0])
    return error
