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

from gatequant import _native
from gatequant._library import OPERATORS, OPERATORS_INTO

__all__ = ["Tensor", "is_exporting", "run", "torch"]

_PLAIN = (Tensor, torch.nn.Parameter)


class _OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """Training loops catch torch's kind."""


def run(operator: str, arguments: tuple[Any, ...], out: Sequence[Tensor] | None) -> Any:
    if out is None:
        op, flat = OPERATORS[operator], arguments
    else:
        op, flat, arguments = OPERATORS_INTO[operator], (*out, *arguments), (out, *arguments)
    plain = type(flat[0]) in _PLAIN
    if not plain and "torch.distributed.tensor" in sys.modules:
        import gatequant.distributed  # noqa: F401  (registers the DTensor rules; slow to import)
    if is_dynamo_compiling():
        # A float that was worked out in the graph would otherwise keep an old value.
        guard = torch.fx.experimental.symbolic_shapes.guard_scalar
        return op(*(guard(value) if isinstance(value, float) else value for value in arguments))
    try:
        if _native.begin_torch_call(flat, Tensor, "requires_grad") and is_grad_enabled():
            _refuse_learned_options(op, arguments)
        elif plain and not (
            _C._has_torch_function(flat) or _C._are_functorch_transforms_active() or forward_ad._current_level >= 0
        ):
            # Nothing is watching. The way round autograd's Python kernels halves a small call's time.
            with _C._AutoDispatchBelowADInplaceOrView():
                result = _C._dispatch_call_boxed(op._handle, *arguments)
            return result if out is None else _C._increment_version(out)
        return op(*arguments)
    except RuntimeError as error:
        raise _with_its_kind(error, op, arguments) from None


def _refuse_learned_options(op: Any, arguments: tuple[Any, ...]) -> None:
    """torch would take a parameter's value as a number, and its gradient would be lost."""
    for parameter, value in zip(op._schema.arguments, arguments, strict=True):
        if isinstance(value, Tensor) and value.requires_grad and "Tensor" not in str(parameter.type):
            raise TypeError(f"{parameter.name} requires grad, but has no derivative: pass a number, or see fake_quant")


def _with_its_kind(error: RuntimeError, op: Any, arguments: tuple[Any, ...]) -> Exception:
    """torch reports a refused call, and an argument that does not fit the schema, as a RuntimeError."""
    if failure := _native.take_torch_failure():
        return _OutOfMemoryError(str(failure)) if isinstance(failure, MemoryError) else failure
    try:
        _C._check_schema_allow_fake_script_object(op._schema, *arguments)
    except RuntimeError:
        return TypeError(str(error).splitlines()[0])
    return error
