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

from gatequant._library import EAGER, OPERATORS, OPERATORS_INTO
from gatequant._native import operators, take_torch_failure

__all__ = ["Tensor", "is_exporting", "run", "torch"]


class _OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """Training loops catch torch's kind."""


def run(operator: str, arguments: tuple[Any, ...], out: list[Tensor] | None) -> Any:
    if is_dynamo_compiling():
        # A float that was worked out in the graph would otherwise keep an old value.
        guard = torch.fx.experimental.symbolic_shapes.guard_scalar
        return _dispatch(operator, [guard(value) if isinstance(value, float) else value for value in arguments], out)
    # Where nothing watches, a call goes round autograd's Python kernels, which would double a small call's time.
    in_mode = _C._len_torch_dispatch_stack() or _C._is_torch_function_mode_enabled() or _C._is_tracing()
    watched = in_mode or _C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    try:
        call = None if watched else EAGER[operator][out is not None]
        result = operators[operator].run_on_torch(arguments, out, call, is_grad_enabled())
        if result is NotImplemented:
            return _dispatch(operator, arguments, out)
    except NotImplementedError:  # the eager forms have no kernel for meta tensors
        return _dispatch(operator, arguments, out)
    except RuntimeError:  # as which torch reports any refusal
        if (failure := take_torch_failure()) is None:
            raise
        raise (_OutOfMemoryError(str(failure)) if isinstance(failure, MemoryError) else failure) from None
    return result if out is None else _C._increment_version(out)


def _dispatch(operator: str, arguments: Sequence[Any], out: list[Tensor] | None) -> Any:
    if type(arguments[0]) is not Tensor and "torch.distributed.tensor" in sys.modules:
        import gatequant.distributed  # noqa: F401  (registers the DTensor rules; slow to import)
    return OPERATORS[operator](*arguments) if out is None else OPERATORS_INTO[operator](out, *arguments)
