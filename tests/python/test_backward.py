"""glu_backward_mx_quant against float64 autograd."""

import pytest
import torch

import exact
import gatequant as gq
from helpers import ACTIVATIONS, DTYPES, GATES, GPT_OSS, randn

BOUND = 2.0**-16

pytestmark = pytest.mark.skipif(torch.__version__ < "2.14", reason="earlier clamps pass a gradient at their edges")


def check(grad, x, **options):
    result = gq.glu_backward_mx_quant(grad, x, **options)
    x64, weight = x.double().requires_grad_(), options.pop("row_weight", None)
    weight64 = (torch.ones(len(x)) if weight is None else weight).double().requires_grad_()
    wanted, weight_wanted = torch.autograd.grad(
        exact.glu(x64, **options, row_weight=weight64), (x64, weight64), grad.double()
    )

    # The gate's gradient has an absolute bound, in units of what multiplies the activation's derivative.
    gate, limit = options.get("gate", "left"), options.get("limit", torch.inf)
    gates, up = exact.halves(x.double(), gate)
    factor = (up.clamp(-limit, limit) + options.get("up_bias", 0)) * grad * weight64.detach()[:, None]
    slack = wanted.abs() * BOUND
    if options.get("activation") != "relu2":  # whose derivative has no cancellation
        exact.halves(slack, gate)[0].copy_(factor.abs() * (gates < limit) * BOUND / 2)
    for side in result:
        exact.assert_quantizes(side, wanted, slack, x.dtype)

    if weight is None:
        assert result.row_weight_grad is None
    else:
        terms = (exact.glu(x, **options) * grad).abs().sum(1)
        assert ((result.row_weight_grad - weight_wanted).abs() <= terms * BOUND).all()
    return result


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("extras", [{}, dict(limit=2.5, up_bias=0.5, row_weight=torch.linspace(-1, 2, 70))])
def test_follows_autograd(dtype, gate, activation, extras):
    x = randn(70, 2 * 299, dtype=dtype) / 2
    check(randn(70, 299, dtype=dtype, seed=1), x, activation=activation, gate=gate, **extras)


def test_gpt_oss():
    check(randn(64, 2880, seed=1), randn(64, 2 * 2880).abs() * 3 - 2, row_weight=torch.linspace(0, 1, 64), **GPT_OSS)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_at_the_clamps_edges(dtype, activation):
    limit = torch.tensor(2.0, dtype=dtype)
    around = torch.stack([limit.nextafter(limit - 1), limit, limit.nextafter(limit + 1)])
    edges = torch.cat([around, -around])
    x = torch.cartesian_prod(edges, edges)
    result = check(torch.full((36, 1), 0.7, dtype=dtype), x, activation=activation, limit=2.0)
    flows = torch.stack([x[:, 0] < 2, x[:, 1].abs() < 2], 1)
    if activation == "relu2":
        flows &= x[:, :1] > 0
    assert torch.equal(result.row.dequantize() != 0, flows)


def test_rows_past_the_last_group_have_no_weight_gradient():
    x, grad, weight = randn(9, 64), randn(9, 32), torch.ones(9)
    whole = gq.glu_backward_mx_quant(grad, x, row_weight=weight).row_weight_grad
    x[5:] = torch.nan
    short = gq.glu_backward_mx_quant(
        grad, x, row_weight=weight, group_ends=[2, 5], allow_unused_rows=True
    ).row_weight_grad
    assert short.tolist() == [*whole[:5].tolist(), 0, 0, 0, 0]
