"""torch.ops.gatequant: registers the operators, and calls them."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from gatequant import _fake, _native

__all__ = ["OPERATORS", "OPERATORS_INTO", "Tensor", "ends_from_list", "run"]

if torch.__version__ < "2.11.0a0":  # compares as a version
    raise ImportError(f"gatequant needs torch 2.11 or later, not {torch.__version__}")

_native.register_torch_operators(torch._C.__file__)

OPERATORS = {name: getattr(torch.ops.gatequant, name).default for name in _native.numpy_operators}
OPERATORS_INTO = {name: getattr(torch.ops.gatequant, f"{name}_into").default for name in OPERATORS}

_library = torch.library.Library("gatequant", "FRAGMENT")
for _op in (*OPERATORS.values(), *OPERATORS_INTO.values()):
    torch.library.register_fake(_op, _fake.kernel_for(_op), lib=_library)
    # Skipping autograd accepts inputs that require grad, and leaves the outputs outside the graph.
    _library.impl(_op, torch.library.fallthrough_kernel, "Autograd")


class _OutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """Training loops catch torch's kind."""


def run(operator: str, arguments: tuple[Any, ...], out: Sequence[Tensor] | None) -> Any:
    if type(arguments[0]) is not Tensor and "torch.distributed.tensor" in sys.modules:
        import gatequant.distributed  # noqa: F401  (registers the DTensor rules; slow to import)
    try:
        if out is None:
            op = OPERATORS[operator]
            # Dynamo must see the operator; eager code skips its wrapper, which is 5% of a small call.
            return op(*arguments) if is_dynamo_compiling() else op._op(*arguments)
        OPERATORS_INTO[operator](out, *arguments)
    except RuntimeError as error:
        if is_compiling():
            raise
        raise _with_its_kind(error) from None
    if not is_compiling():
        torch.autograd.graph.increment_version(out)  # lets autograd notice that a saved tensor changed
    return None


def ends_from_list(ends: Sequence[int], matrix: Tensor) -> Tensor:
    return torch.tensor(ends, dtype=None if ends else torch.int64, device=matrix.device)


def _with_its_kind(error: RuntimeError) -> Exception:
    """torch reports a refused call, and an argument that does not fit the schema, as a RuntimeError."""
    failure = _native.take_torch_failure()
    if failure is not None and str(failure) in str(error):
        return _OutOfMemoryError(str(failure)) if isinstance(failure, MemoryError) else failure
    if "Expected a value of type" in str(error):
        return TypeError(str(error).splitlines()[0])
    return error
