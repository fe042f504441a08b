"""Layers on torch's scaled products equal the same layers on ordinary ones.

The products are strict stand-ins, and also the real ones where there is a GPU: `make gpu-check` runs this file.
"""

import copy

import pytest
import torch
from strict_products import StrictGpu

import gatequant as gq
from gatequant.nn import _scaled, _served_rows

ENDS = torch.tensor([0, 45, 45, 46, 203])
DENSE = [("mxfp8", 10), ("mxfp8", 12), ("mxfp4", 10), ("nvfp4", 10), ("nvfp4", 12), ("fp8_block", 9)]
HAS_GPU = gq.built_with_cuda() and torch.cuda.is_available()


@pytest.fixture(params=["stand-in", "gpu"])
def check(request, monkeypatch):
    if request.param == "gpu" and not HAS_GPU:
        pytest.skip("needs a GPU, and a build with CUDA")
    torch.manual_seed(0)

    def results(layer, inputs, mode, device):
        layer, (x, *more) = copy.deepcopy(layer).to(device), (tensor.to(device, copy=True) for tensor in inputs)
        y = getattr(layer, "ragged", layer)(x.requires_grad_(mode == "train"), *more)
        grad = torch.linspace(0, 1e4, y.numel()).sin().view(y.shape).to(y)
        grads = torch.autograd.grad(y, [x, *layer.parameters()], grad) if mode == "train" else ()
        return [tensor.detach().float().cpu() for tensor in (y, *grads)]

    def compare(layer, inputs, fmt, mode, generation, products, **options):
        if request.param == "gpu" and generation not in (None, torch.cuda.get_device_capability()[0]):
            pytest.skip("for another GPU")
        options |= {"seed": 7} if mode == "train" and "fp4" in fmt else {}
        gq.nn.convert(layer.bfloat16(), fmt, mode=mode, only="all", verbose=False, **options)
        inputs = [inputs[0].bfloat16(), *inputs[1:]]
        wanted, gpu = results(layer, inputs, mode, "cpu"), StrictGpu(generation or 9)
        if request.param == "stand-in":
            monkeypatch.setattr(_scaled, "generation", lambda _: gpu.generation)
            monkeypatch.setattr(_served_rows, "_USES_ONEDNN", False)
            monkeypatch.setattr(torch.nn.functional, "scaled_mm", gpu.dense)
            monkeypatch.setattr(torch, "_scaled_grouped_mm", gpu.grouped)
            monkeypatch.setattr(torch, "_int_mm", gpu.integer)
        actual = results(layer, inputs, mode, "cuda" if request.param == "gpu" else "cpu")
        assert request.param == "gpu" or gpu.calls == products
        # In a gated layer, one product's last bit can tip the next one's codes. Hadamard's padding holds noise too.
        worst = 0.01 if isinstance(layer, torch.nn.Linear) else 0.03
        for ours, ordinary in zip(actual, wanted, strict=True):
            assert (ours - ordinary).norm() <= (5 * worst if "fp4" in fmt else worst) * ordinary.norm()

    return compare


@pytest.mark.parametrize("mode", ["train", "serve"])
@pytest.mark.parametrize(("fmt", "generation"), DENSE)
def test_linear(check, fmt, generation, mode):
    layer = torch.nn.Linear(640, 256) if fmt == "fp8_block" else torch.nn.Linear(160, 96)
    check(layer, [torch.randn(203, layer.in_features)], fmt, mode, generation, 3 if mode == "train" else 1)


@pytest.mark.parametrize(("mode", "tokens", "products"), [("train", 203, 6), ("serve", 1, 3)])
@pytest.mark.parametrize(("fmt", "generation"), DENSE)
def test_feed_forward(check, fmt, generation, mode, tokens, products):
    check(gq.nn.FeedForward(128, 256, True, fmt=fmt), [torch.randn(tokens, 128)], fmt, mode, generation, products)


@pytest.mark.parametrize(("mode", "products"), [("train", 6), ("serve", 2)])
def test_experts(check, mode, products):
    inputs = [torch.randn(203, 160), ENDS, torch.rand(203)]
    check(gq.nn.Experts(5, 160, 96, True, fmt="mxfp8"), inputs, "mxfp8", mode, 10, products)


@pytest.mark.parametrize("tokens", [1, 203])
@pytest.mark.parametrize(("fmt", "widths"), [("int8", (75, 99)), ("int8", (64, 96)), ("fp8", (64, 96))])
def test_row_scales(check, fmt, widths, tokens):
    check(gq.nn.FeedForward(*widths, fmt="mxfp8"), [torch.randn(tokens, widths[0])], fmt, "serve", None, 2)


def test_fp8_blocks_that_are_not_square(check):
    check(torch.nn.Linear(256, 128), [torch.randn(6, 256)], "fp8_block", "train", 9, 3, square=False)


@pytest.mark.parametrize(
    ("fmt", "generation", "features"),
    [("mxfp4", 12, 128), ("mxfp8", 9, 128), ("fp8_block", 9, 576), ("mxfp6", 10, 128)],
)
def test_other_cases_take_ordinary_products(check, fmt, generation, features):
    check(gq.nn.FeedForward(features, 128, fmt=fmt), [torch.randn(20, features)], fmt, "train", generation, 0)
