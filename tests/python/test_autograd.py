"""No gradient is lost, and none is stale."""

import copy

import pytest
import torch
from torch.autograd import forward_ad

import gatequant as gq
from helpers import CALLS, arrays, assert_same, call, randn

ENDS = torch.tensor([5, 40])
names_fake_quant = pytest.raises(RuntimeError, match="fake_quant")


def weight():
    return randn(40, 64, dtype=torch.float32).requires_grad_()


class Layer(torch.nn.Module):
    def forward(self, x, w):
        return torch.nn.functional.linear(x, gq.mx_quant(w).row.dequantize()).sum()


def exported(decomposed):
    """Traced on inputs that need no gradient."""
    program = torch.export.export(Layer(), (weight().detach(), weight().detach()))
    return (program.run_decompositions() if decomposed else program).module()


MODES = {
    "eager": Layer,
    "compiled": lambda: torch.compile(Layer(), fullgraph=True),
    "exported": lambda: exported(False),
    "decomposed": lambda: exported(True),
}


@pytest.mark.parametrize("mode", MODES)
def test_a_backward_pass_raises_only_if_it_reaches_a_result(mode):
    layer, x, w = MODES[mode](), weight(), weight()
    loss = layer(x, w)
    torch.testing.assert_close(loss, Layer()(x, w.detach()))
    with names_fake_quant:
        loss.backward()
    x.grad = None
    layer(x, w.detach()).backward()
    torch.testing.assert_close(x.grad, gq.mx_quant(w.detach()).row.dequantize().sum(0).expand_as(x))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("with_out", [False, True])
def test_every_floating_output_raises(name, with_out):
    x = randn(40, 136)
    expected = call(name, x, ENDS)
    options = dict(out=call(name, x.clone().requires_grad_(), ENDS)) if with_out else {}
    result = call(name, x.requires_grad_(), ENDS, **options)
    assert_same(result, expected)
    for array in filter(torch.is_floating_point, arrays(result)):
        with names_fake_quant:
            array.backward(torch.empty_like(array), retain_graph=True)


@pytest.mark.parametrize("argument", ["row_weight", "smooth"])
def test_a_factor_s_gradient_is_not_lost(argument):
    with names_fake_quant:
        gq.glu_quant(randn(4, 8), **{argument: torch.ones(4, requires_grad=True)}).scales.sum().backward()


def test_an_option_s_gradient_is_not_lost():
    x, alpha = randn(4, 8), torch.nn.Parameter(torch.tensor(2.0))
    with pytest.raises(ValueError, match="alpha requires grad"):
        gq.glu_quant(x, alpha=alpha)
    with torch.no_grad():
        assert_same(gq.glu_quant(x, alpha=alpha), gq.glu_quant(x, alpha=2.0))


def test_function_transforms_and_forward_mode():
    x, w = weight().detach(), weight().detach()
    torch.testing.assert_close(torch.func.grad(Layer())(x, w)[0], gq.mx_quant(w).row.dequantize().sum(0))
    with names_fake_quant:
        torch.func.grad(Layer(), argnums=1)(x, w)
    with names_fake_quant:
        torch.func.jvp(lambda w: Layer()(x, w), (w,), (w,))
    with names_fake_quant, forward_ad.dual_level():
        gq.quant(forward_ad.make_dual(w, w))


@pytest.mark.parametrize("fmt", ["e4m3", "e2m1"])
def test_a_compiled_step_may_also_return_results(fmt):
    @torch.compile(fullgraph=True)
    def step(w):
        pair = gq.mx_quant(w, fmt=fmt)
        return (w * 3).sum(), pair, pair.row.dequantize()

    w = weight()
    step(w)[0].backward()
    assert (w.grad == 3).all()
    with names_fake_quant:
        step(w)[2].sum().backward()


def test_out_with_a_history_is_refused():
    row, w = gq.mx_quant(randn(40, 64)).row, weight()
    for out in (w, w * 2):
        before = out.detach().clone()
        with pytest.raises(ValueError, match="out requires grad"):
            row.dequantize(out=out)
        with pytest.raises(ValueError, match="out requires grad"):
            torch.ops.gatequant.mx_dequantize_into([out], row.data, row.scales, 40, 64)
        assert torch.equal(out, before)
    with torch.no_grad():
        assert_same(row.dequantize(out=w), row.dequantize())


def test_a_shallow_copy_keeps_the_history():
    with names_fake_quant:
        copy.copy(gq.mx_quant(weight()).row).dequantize().sum().backward()


def test_an_overwritten_result_forgets_its_input():
    result = gq.quant(weight())
    assert not gq.quant(weight().detach(), out=result).scales.requires_grad


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write", [lambda x, out: gq.quant(x, out=out), lambda x, out: torch.ops.gatequant.quant_into(list(out), x)]
)
def test_autograd_notices_an_overwritten_out(write, mode):
    x, factor = randn(4, 64), torch.ones(4, 1, requires_grad=True)
    result = gq.quant(x)
    loss = (factor * result.scales).sum()
    with mode():
        write(x, result)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("fmt", ["e4m3", "e2m1", "e2m3", "nvfp4"])
def test_a_deep_copy_refuses_a_backward_pass(fmt, mode):
    layer = Layer()
    layer.pair = gq.mx_quant(weight(), fmt=fmt)
    with mode():
        copied = copy.deepcopy(layer).pair
    assert_same(copied, layer.pair)
    for side, original in zip(copied, layer.pair, strict=True):
        assert side.data.data_ptr() != original.data.data_ptr()
        with names_fake_quant:
            torch.nn.functional.linear(weight(), side.dequantize()).sum().backward()


def test_a_deep_copy_of_a_named_tuple_refuses_a_backward_pass():
    with names_fake_quant:
        copy.deepcopy(gq.quant(weight())).scales.sum().backward()
    with names_fake_quant:
        copy.deepcopy(gq.swiglu_mx_quant_with_dual_axis(weight().bfloat16())).y1.float().sum().backward()


def test_a_deep_copy_follows_a_copied_parameter():
    scales = torch.nn.Parameter(torch.ones(4, 1))
    rows, copied = copy.deepcopy([gq.ScaledRows(torch.ones(4, 8, dtype=torch.int8), scales), scales])
    assert rows.scales is copied is not scales
