"""Quantizing has no derivative, so a backward pass that reaches a result raises. fake_quant's is the identity."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

_MESSAGE = (
    "a gradient reached one of gatequant's quantized results, which have no derivative. "
    "Use fake_quant for a straight-through gradient, or detach the input to leave it without one"
)


@torch.library.custom_op("gatequant::refuse_gradient", mutates_args=())
def refuse_gradient(grads: Sequence[Tensor], like: Tensor) -> Tensor:
    """Stands in a compiled backward pass, which is traced long before anyone asks for it.

    That pass hands zeros to the results that the loss does not depend on, and their gradient is zero.
    """
    if any((grad.view(torch.uint8) if grad.itemsize == 1 else grad).any() for grad in grads):
        raise RuntimeError(_MESSAGE)
    return torch.empty_like(like).view(torch.uint8 if like.itemsize == 1 else like.dtype).zero_().view(like.dtype)


refuse_gradient.register_fake(lambda grads, like: torch.empty_like(like))


class _NoDerivative(_SingleLevelFunction):
    """Ties outputs that are already computed to their inputs. Single-level, since it runs below torch.func."""

    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*(tensor for tensor in inputs if tensor is outputs[0]))
        ctx.traced_inputs = inputs if is_fake(inputs[-1]) else None
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        reached = [grad for grad in grads if grad is not None]
        if not reached:
            return (None,) * len(ctx.needs_input_grad)
        if ctx.traced_inputs is None:
            raise RuntimeError(_MESSAGE)
        return None, *(refuse_gradient(reached, tensor.detach()) for tensor in ctx.traced_inputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> None:
        raise RuntimeError(_MESSAGE)


class _StraightThrough(_SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, outputs: list[Tensor], v: Tensor) -> Tensor:
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad

    @staticmethod
    def jvp(ctx: Any, outputs: None, tangent: Tensor) -> Tensor:
        return tangent.clone()


def tracked(arguments: Sequence[object]) -> list[Tensor]:
    """The tensors that autograd follows, backward or forward."""
    backward, forward = torch.is_grad_enabled(), forward_ad._current_level >= 0
    return [
        tensor
        for tensor in arguments
        if isinstance(tensor, Tensor)
        and ((backward and tensor.requires_grad) or (forward and forward_ad.unpack_dual(tensor).tangent is not None))
    ]


def tie(outputs: list[Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`outputs`, made to raise when a gradient for `inputs` reaches them."""
    # A traced graph goes straight to what was quantized, since it could not sum gradients in 8-bit dtypes.
    roots = [root for tensor in inputs for root in getattr(tensor.grad_fn, "traced_inputs", None) or [tensor]]
    with enable_single_level_autograd_function():
        tied: tuple[Tensor, ...] = _NoDerivative.apply(outputs, *roots)  # type: ignore[attr-defined]
    return tied


def tied_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """torch deep-copies only tensors with no history."""
    with torch.inference_mode(False), torch.enable_grad():  # the copy outlives the mode that it is made in
        return tie([deepcopy(tensor.detach(), memo)], [tensor])[0]


def _below_autograd(op: OpOverload, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


def kernel(op: OpOverload, keys: torch.DispatchKeySet, *arguments: Any) -> Any:
    result = _below_autograd(op, keys, *arguments)
    if not (inputs := tracked(arguments)):
        return result
    return tie([result], inputs)[0] if isinstance(result, Tensor) else type(result)(tie(list(result), inputs))


def straight_through_kernel(op: OpOverload, keys: torch.DispatchKeySet, v: Tensor, *options: Any) -> Any:
    if tracked(options):
        raise ValueError("amax requires grad, but fake_quant has a gradient for v alone: detach it")
    result = _below_autograd(op, keys, v, *options)
    if not tracked([v]):
        return result
    with enable_single_level_autograd_function():
        return _StraightThrough.apply([result], v)  # type: ignore[attr-defined]


def into_kernel(op: OpOverload, keys: torch.DispatchKeySet, out: list[Tensor], *arguments: Any) -> None:
    # An earlier result may be overwritten. Any other history would give a stale gradient.
    if any(tensor._is_view() or not hasattr(tensor.grad_fn, "traced_inputs") for tensor in tracked(out)):
        raise ValueError("out requires grad, but has no derivative: use torch.no_grad(), or see fake_quant")
    inputs = tracked(arguments)
    if inputs and op._opname == "fake_quant_into":
        raise ValueError("out is given, but v requires grad: drop it, or use torch.no_grad()")
    _below_autograd(op, keys, out, *arguments)
    for tensor in tracked(out):
        tensor.detach_()
    for tensor in out:  # one at a time, as torch demands of views
        if inputs and tensor.is_floating_point():
            tie([tensor], [tensor, *inputs])


def version_kernel(op: OpOverload, keys: torch.DispatchKeySet, out: list[Tensor], *arguments: Any) -> None:
    """Lets autograd notice that a tensor which it saved has been overwritten."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        op.redispatch(keys & torch._C._after_ADInplaceOrView_keyset, out, *arguments)
    torch.autograd.graph.increment_version(out)
