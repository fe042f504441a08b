"""fake_quant's values, and its straight-through gradient."""

import io

import pytest
import torch
from torch.func import grad, jvp, vmap
from torch.utils.checkpoint import checkpoint

import gatequant as gq
from helpers import RECIPES, assert_same, randn, to_numpy, wide

each_host = pytest.mark.parametrize("host", [torch.clone, to_numpy], ids=["torch", "numpy"])


@each_host
@pytest.mark.parametrize("axis", ["row", "col"])
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_equals_quantizing_and_dequantizing(host, axis, recipe):
    v, options = wide(150, 200).view(1, 3, 2, 25, 200), recipe | dict(group_ends=[44, 44, 140], allow_unused_rows=True)
    wanted = getattr(gq.mx_quant(v, **options), axis).dequantize(v.dtype).view(v.shape)
    result = gq.fake_quant(host(v), axis=axis, **options)
    assert_same(result, wanted)
    result[...] = 1
    assert gq.fake_quant(host(v), axis=axis, **options, out=result) is result
    assert_same(result, wanted)


@each_host
def test_shapes(host):
    assert_same(gq.fake_quant(host(torch.tensor([6.0, 0.3, 2.5])), "mxfp4"), torch.tensor([6.0, 0.5, 2.0]))
    assert gq.fake_quant(host(randn(2, 0, 8)), "nvfp4").shape == (2, 0, 8)
    v = host(randn(2, 3, 8))
    with pytest.raises(ValueError, match=r"out has shape \[3, 2, 8\]"):
        gq.fake_quant(v, out=host(randn(3, 2, 8)))
    with pytest.raises(ValueError, match="out has strides"):
        gq.fake_quant(v, out=host(randn(3, 2, 8)).swapaxes(0, 1))


class Layer(torch.nn.Module):
    def forward(self, x, w):
        return torch.nn.functional.linear(gq.fake_quant(x, "nvfp4", amax="row"), gq.fake_quant(w, "mxfp4"))


def inputs():
    return randn(2, 5, 64, dtype=torch.float32), randn(8, 64, dtype=torch.float32, seed=1)


def exported():
    file = io.BytesIO()
    torch.export.save(torch.export.export(Layer(), inputs()), file)
    return torch.export.load(file).module()


MODES = {
    "eager": Layer,
    "compiled": lambda: torch.compile(Layer(), fullgraph=True),
    "exported": exported,
    "checkpointed": lambda: lambda x, w: checkpoint(Layer(), x, w, use_reentrant=False),
    "reentrant": lambda: lambda x, w: checkpoint(Layer(), x, w, use_reentrant=True),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_gradient_passes_straight_through(mode, autocast):
    x, w = (tensor.requires_grad_() for tensor in inputs())
    quantized = [gq.fake_quant(x.detach(), "nvfp4", amax="row"), gq.fake_quant(w.detach(), "mxfp4")]
    layer = MODES[mode]()
    with torch.autocast("cpu", enabled=autocast):
        result, wanted = layer(x, w), torch.nn.functional.linear(*(tensor.requires_grad_() for tensor in quantized))
    for output in (result, wanted):
        output.backward(randn(2, 5, 8, dtype=output.dtype))
    torch.testing.assert_close([result, x.grad, w.grad], [wanted, *(tensor.grad for tensor in quantized)])


def test_function_transforms():
    v, tangent = randn(3, 4, 32, dtype=torch.float32), randn(3, 4, 32, dtype=torch.float32, seed=1)

    def quantize(v):
        return gq.fake_quant(v, "nvfp4")

    def loss(v):
        return quantize(v).square().sum()

    each = torch.stack([quantize(sample) for sample in v])
    assert torch.equal(vmap(quantize, in_dims=1)(v.transpose(0, 1)), each)
    assert torch.equal(grad(loss)(v), 2 * quantize(v))
    assert torch.equal(vmap(grad(loss))(v), 2 * each)
    assert torch.equal(grad(lambda v: vmap(loss)(v).sum())(v), 2 * each)
    assert torch.equal(grad(lambda v: grad(loss)(v).sum())(v), torch.full_like(v, 2))
    assert_same(jvp(quantize, (v,), (tangent,)), (quantize(v), tangent))


def test_the_result_may_be_changed_in_place():
    v = randn(4, 32).requires_grad_()
    gq.fake_quant(v).mul_(3).sum().backward()
    assert (v.grad == 3).all()


def test_what_has_no_gradient_is_refused():
    v = randn(4, 32, dtype=torch.float32).requires_grad_()
    with pytest.raises(ValueError, match="amax requires grad"):
        gq.fake_quant(v, "nvfp4", amax=v.abs().max())
    with pytest.raises(ValueError, match="out is given, but v requires grad"):
        gq.fake_quant(v, out=torch.empty(4, 32))


def test_a_compiled_graph_serves_every_seed():
    def quantize(v, seed):
        return gq.fake_quant(v, "mxfp4", rounding="stochastic", seed=seed)

    torch.compiler.reset()
    v, compiled = randn(8, 64), torch.compile(quantize, fullgraph=True)
    for count, seed in enumerate([5, 6, 7, 0, 1, 2**40]):
        with torch.compiler.set_stance("default" if count < 2 else "fail_on_recompile"):
            assert_same(compiled(v, seed), quantize(v, torch.tensor(seed)))


def test_vmap_gives_different_randomness_or_refuses():
    v = randn(4, 64).expand(2, 4, 64)

    def quantize(v, seed):
        return gq.fake_quant(v, "mxfp4", rounding="stochastic", seed=seed)

    for seed in (1, torch.tensor([1])):
        assert_same(vmap(quantize, (0, None), randomness="same")(v, seed)[1], quantize(v[0], 1))
        with pytest.raises(ValueError, match="seed is the same for every sample"):
            vmap(quantize, (0, None), randomness="different")(v, seed)
    mapped = vmap(quantize, randomness="different")(v, torch.tensor([1, 2]))
    assert_same(mapped, torch.stack([quantize(v[0], 1), quantize(v[0], 2)]))
    torch.manual_seed(0)
    assert not torch.equal(*vmap(lambda v: quantize(v, torch.randint(2**62, (1,))), randomness="different")(v))
    assert torch.equal(*vmap(gq.fake_quant, randomness="different")(v))


def test_vmap_of_an_empty_batch():
    v = torch.empty(4, 0, 32, requires_grad=True)
    result = vmap(gq.fake_quant, 1)(v)
    result.sum().backward()
    assert (result.shape, v.grad.shape) == ((0, 4, 32), v.shape)
    one = randn(4, 32)
    assert vmap(lambda amax: gq.fake_quant(one, "nvfp4", amax=amax))(torch.empty(0, 1)).shape == (0, 4, 32)
