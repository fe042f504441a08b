"""What the layers compute, against formulas written out with `fake_quant`."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from nn_helpers import FORMATS, WORST, Gated, convert, error, family, result_and_gradients, routes
from torch import nn

import gatequant as gq

ENDS = torch.tensor([0, 45, 45, 46, 200])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("activations", [True, False])
@pytest.mark.parametrize("fmt", FORMATS)
def test_qat_is_fake_quant_with_a_straight_gradient(fmt, activations):
    layer = gq.nn.Linear(200, 72, fmt=fmt, activations=activations, scale_rule=None, square=False)
    by_row = {"amax": "row"} if fmt == "nvfp4" else {}

    def formula(x):
        x = gq.fake_quant(x, fmt, **by_row) if activations else x
        return F.linear(x, gq.fake_quant(layer.weight, fmt), layer.bias)

    x = torch.randn(2, 9, 200)
    wanted = result_and_gradients(layer, x, call=formula)
    torch.testing.assert_close(result_and_gradients(layer, x), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("fmt", ["mxfp8", "fp8_block", "nvfp4"])
def test_train_follows_the_published_recipe(fmt):
    layer, x, grad = gq.nn.Linear(200, 136, False, fmt=fmt, mode="train"), torch.randn(150, 200), torch.randn(150, 136)
    torch.manual_seed(5)
    y = layer(x.requires_grad_())
    ours = y, *torch.autograd.grad(y, [x, layer.weight], grad)

    def sides(v, **options):
        return [side.dequantize() for side in gq.mx_quant(v.detach(), fmt=fmt, **options)]

    torch.manual_seed(5)
    rotated = {"hadamard": True, "layout": "gemm"} if fmt == "nvfp4" else {}
    random = {"rounding": "stochastic", "seed": torch.randint(2**62, (1,))} if fmt == "nvfp4" else {}
    x, w, dy = sides(x, **rotated), sides(layer.weight, square=fmt != "mxfp8"), sides(grad, **rotated, **random)
    torch.testing.assert_close(ours, (x[0] @ w[0].T, dy[0] @ w[1], dy[1].T @ x[1]))


@pytest.mark.parametrize("mode", ["qat", "train"])
@pytest.mark.parametrize("fmt", FORMATS)
def test_a_feed_forward_layer_and_its_gradients(fmt, mode):
    layer = gq.nn.FeedForward(72, 100, True, fmt=fmt, mode=mode, alpha=1.5, limit=1.0, up_bias=0.5)

    def formula(x):
        gate, up = (F.linear(x, part.weight, part.bias) for part in (layer.gate_proj, layer.up_proj))
        gate = gate.clamp(max=1)
        return F.linear(gate * (1.5 * gate).sigmoid() * (up.clamp(-1, 1) + 0.5), *layer.down_proj.parameters())

    x = torch.randn(3, 50, 72) / 2
    for ours, wanted in zip(*(result_and_gradients(layer, x, call=call) for call in (layer, formula)), strict=True):
        assert error(ours, wanted) < WORST[fmt]


@pytest.mark.parametrize("mode", ["qat", "train"])
@pytest.mark.parametrize("fmt", FORMATS)
def test_ragged_experts_and_their_gradients(fmt, mode):
    layer = gq.nn.Experts(5, 72, 100, True, fmt=fmt, mode=mode, activation="gelu")
    with torch.no_grad():  # so that a global scale shared with another expert would erase this one
        layer.down_proj[1] *= 1e-6
    expert = torch.bucketize(torch.arange(200), ENDS, right=True)

    def formula(x, ends, shares):
        gate, up = ((layer.gate_up_proj[expert] @ x[..., None])[..., 0] + layer.gate_up_proj_bias[expert]).chunk(2, 1)
        y = (layer.down_proj[expert] @ (F.gelu(gate) * up)[..., None])[..., 0] + layer.down_proj_bias[expert]
        return y * shares[:, None]

    inputs = torch.randn(200, 72), ENDS, torch.rand(200)
    ours, wanted = (result_and_gradients(layer, *inputs, call=call) for call in (layer.ragged, formula))
    assert max(map(error, ours, wanted)) < WORST[fmt]
    assert error(ours[0][:45], wanted[0][:45]) < WORST[fmt]
    assert not any(grad[[0, 2]].any() for grad in ours[3:])  # the experts with no tokens


@pytest.mark.parametrize("mode", ["qat", "train"])
def test_bad_routes_are_refused(mode):
    layer, x = gq.nn.Experts(2, 32, 32, fmt="mxfp8", mode=mode), torch.randn(8, 32)
    with pytest.raises(RuntimeError, match="not counts"):
        layer.ragged(x, torch.tensor([4, 4]))
    with pytest.raises(ValueError, match="each of 2 experts"):
        layer.ragged(x, torch.tensor([8]))
    with pytest.raises(RuntimeError, match="does not exist"):
        layer(x, torch.full((8, 1), -1), torch.ones(8, 1))


@pytest.mark.parametrize("frozen", ["a", "abc", "c"])
def test_frozen_weights_change_no_other_gradient(frozen):
    layer, x = convert(Gated(), "mxfp8", mode="train"), torch.randn(40, 64)
    layer(x).square().sum().backward()
    wanted = {name: weight.grad for name, weight in layer.named_parameters()}
    layer.zero_grad()
    for name in frozen:
        layer.get_submodule(name).weight.requires_grad_(False)
        wanted[f"{name}.weight"] = None
    layer(x).square().sum().backward()
    torch.testing.assert_close({name: weight.grad for name, weight in layer.named_parameters()}, wanted)


@pytest.mark.parametrize(("fmt", "mode"), [("nvfp4", "qat"), ("nvfp4", "train"), ("nvfp4", "serve"), ("int8", "serve")])
def test_no_tokens(fmt, mode):
    dense, experts = (convert(layer, fmt, mode=mode) for layer in (Gated(), gq.nn.Experts(4, 64, 32, fmt="mxfp8")))
    for layer, inputs in ((dense, [torch.zeros(2, 0, 64)]), (experts, [torch.zeros(0, 64), *routes(0)])):
        assert layer(*inputs).shape == inputs[0].shape
        assert mode == "serve" or not any(grad.any() for grad in result_and_gradients(layer, *inputs))


@pytest.mark.parametrize(("fmt", "mode"), [*((fmt, "serve") for fmt in WORST), *((fmt, "qat") for fmt in FORMATS)])
@torch.no_grad()
def test_no_token_depends_on_another(fmt, mode):
    x = torch.randn(40, 64)
    for layer, more in ((Gated(), ()), (gq.nn.Experts(4, 64, 32, fmt="mxfp8"), routes(40))):
        layer = convert(layer, fmt, mode=mode)
        assert torch.equal(layer(x, *more)[:20], layer(torch.cat([x[:20], 7 * x[20:]]), *more)[:20])


@pytest.mark.parametrize("activations", [True, False])
@pytest.mark.parametrize("fmt", FORMATS)
@torch.no_grad()
def test_serving_gives_what_qat_trained_for(fmt, activations):
    x = torch.randn(40, 64)
    for layer, more in ((Gated(), ()), (family("GptOss").model.layers[0].mlp.experts, routes(40, 3))):
        trained = convert(layer, fmt, activations=activations)
        served = convert(trained, fmt, mode="serve", activations=activations)
        assert error(served(x, *more), trained(x, *more)) < 1e-3


@pytest.mark.parametrize("activations", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("fmt", ["int8", "fp8"])
def test_serving_with_row_scales(fmt, dtype, activations):
    layer, x = Gated(features=75, hidden=99).to(dtype), 20 * torch.randn(2, 20, 75, dtype=dtype)
    served = convert(layer, fmt, mode="serve", activations=activations)
    assert served(x).dtype == dtype
    assert error(served(x), layer(x)) < WORST[fmt]
    assert error(served.c.weight, layer.c.weight) < WORST[fmt] / 2


@pytest.mark.parametrize("options", [{"fmt": "int8"}, {"fmt": "mxfp4", "activations": False}])
def test_serving_has_no_gradient(options):
    x, experts = torch.randn(4, 64, requires_grad=True), gq.nn.Experts(4, 64, 32, fmt="mxfp8")
    for layer, more in ((Gated(), ()), (nn.Linear(64, 64), ()), (experts, routes(4))):
        y = x + convert(layer, mode="serve", only="all", **options)(x, *more)
        with pytest.raises(RuntimeError, match='mode="serve", which has none'):
            y.sum().backward()


def geglu(layer, x):
    return layer.c(F.gelu(layer.b(x)) * layer.a(x))


@torch.no_grad()
def test_calibration_tames_large_channels(monkeypatch):
    layer, (x, calibration) = Gated(geglu, bias=False), torch.randn(2, 500, 64)
    for tensor, factor in ((x, 50), (calibration, 50), (layer.a.weight, 1 / 50), (layer.b.weight, 1 / 50)):
        tensor[:, :2] *= factor
    plain, smoothed, static = (
        convert(layer, "int8", mode="serve", **options)
        for options in ({}, {"calibration": [{"x": calibration}]}, {"calibration": calibration, "static": True})
    )
    assert error(smoothed(x), layer(x)) < min(0.03, error(plain(x), layer(x)) / 3)
    assert error(smoothed.a.weight, layer.a.weight) < 0.02
    monkeypatch.delattr(gq, "glu_quant")
    assert error(static(x), layer(x)) < 0.1


EXACT_SUMS = """
import torch, gatequant as gq
torch.manual_seed(0)
for width in (64, 575, 1536):
    layer = torch.nn.Linear(width, 48, False).requires_grad_(False)
    layer.weight[0], layer.weight[1], layer.weight[2, ::2] = 1, -1, 0
    x = torch.randint(-127, 128, (20, width)).float()
    x[0], x[1], x[2], x[:, 0] = 127, -127, layer.weight[3].sign() * 127, 127  # so that x is its own codes
    served = gq.nn.convert(layer, "int8", mode="serve", only="all").served
    codes, scales = served.state_dict()["codes"], served.scales.view(torch.float32)
    for rows in (x, x[:1]):
        sums = layer(rows).double() / scales
        torch.testing.assert_close(sums, rows.double() @ codes.double().T, rtol=2**-22, atol=0.5)
"""


def test_int8_sums_are_exact_with_and_without_vnni():
    exec(EXACT_SUMS, {})
    subprocess.run([sys.executable, "-c", EXACT_SUMS], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)
