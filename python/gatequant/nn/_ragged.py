"""Ordinary products over ragged groups of rows, and the routing of tokens to experts.

The products are operators, so that torch.compile need not know the groups' sizes. torch's own grouped product
refuses some widths, and may leave an empty group's gradient unwritten.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


def spans(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Each group that has rows, with its number."""
    stops = ends.tolist()
    for group, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
        if stop > start:
            yield group, slice(start, stop)


@torch.library.custom_op("gatequant::ragged_linear", mutates_args=())
def ragged_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Each group's rows of [M, I] times the transpose of its weight in [E, O, I]."""
    y = x.new_empty(len(x), weights.shape[1])
    for group, rows in spans(ends):
        torch.mm(x[rows], weights[group].T, out=y[rows])
    return y


@torch.library.custom_op("gatequant::ragged_weight_gradient", mutates_args=())
def ragged_weight_gradient(grad: Tensor, x: Tensor, ends: Tensor) -> Tensor:
    """[E, O, I], from [M, O] and [M, I]."""
    result, stops = x.new_empty(len(ends), grad.shape[1], x.shape[1]), ends.tolist()
    for part, start, stop in zip(result, [0, *stops], stops, strict=False):
        torch.mm(grad[start:stop].T, x[start:stop], out=part)  # a sum over no rows is zero
    return result


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weights, ends = ctx.saved_tensors
    return (
        ragged_linear(grad, weights.mT, ends) if ctx.needs_input_grad[0] else None,
        ragged_weight_gradient(grad, x, ends) if ctx.needs_input_grad[1] else None,
        None,
    )


ragged_linear.register_fake(lambda x, weights, ends: x.new_empty(x.shape[0], weights.shape[1]))
ragged_linear.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
ragged_weight_gradient.register_fake(lambda grad, x, ends: x.new_empty(ends.shape[0], grad.shape[1], x.shape[1]))


def group_of_each_row(ends: Tensor, rows: int) -> Tensor:
    return torch.bucketize(torch.arange(rows, dtype=ends.dtype, device=ends.device), ends, right=True)


def add_bias(y: Tensor, bias: Tensor | None, ends: Tensor | None) -> Tensor:
    """In place. With `ends`, `bias` has a row for each group."""
    if bias is None:
        return y
    return y.add_(bias if ends is None else bias.index_select(0, group_of_each_row(ends, y.shape[0])))


def route(
    experts: Callable[[Tensor, Tensor, Tensor], Tensor], count: int, x: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    """Sorts the rows of `x` by expert, runs `experts(tokens, ends, shares)`, and sums each row's results."""
    per_token = chosen.shape[-1]
    # transformers marks a slot for no expert with the number of experts.
    shares, chosen = shares.masked_fill(chosen == count, 0), chosen.masked_fill(chosen == count, count - 1)
    sorted_experts, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(count, dtype=chosen.dtype, device=x.device)
    ends = torch.bucketize(numbers, sorted_experts, right=True, out_int32=True)
    torch._assert_async(((chosen >= 0) & (chosen < count)).all(), "a token's expert does not exist")
    tokens = x.flatten(0, -2).index_select(0, order // per_token)
    results = experts(tokens, ends, shares.flatten().index_select(0, order))
    results = results.index_select(0, order.argsort())
    return results.view(*chosen.shape, results.shape[1]).sum(-2).to(x.dtype).view(x.shape)
