"""A Hugging Face model whose SwiGLU feed-forward layers run on INT8 weights and INT8 activations.

Weights have a scale for each output channel and activations one for each token. `glu_quant` stands between
the two INT8 products. A few channels of real activations are far larger than the rest, so a short calibration
text gives each channel a factor that moves part of its range into the weights (SmoothQuant's method).
"""

import argparse
import math
import time
from typing import Any

import torch
import torch.nn.functional as F
from measure import describe_machine, median_seconds, sample_text
from pretrained import load_pretrained
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

import gatequant as gq

TINY = 1e-8
ZERO_POINT = 128


def quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scales = matrix.abs().amax(dim=1, keepdim=True).clamp_(min=TINY) / 127
    return (matrix / scales).round_().to(torch.int8), scales


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """INT8 rows in which the sum of each pair of neighbours fits in INT8 too.

    Without VNNI, an x86 CPU adds two products of an unsigned and a signed byte in 16 bits, and saturates.
    255 * 128 fits, so with these weights every sum is exact.
    """
    pair_sums = weight[:, :-1:2] + weight[:, 1::2]
    data, scales = quantize_rows(torch.cat([weight, pair_sums], dim=1))
    return data[:, : weight.shape[1]].contiguous(), scales.flatten()


class Int8Linear(nn.Module):
    """Takes INT8 rows that were multiplied by `smooth` before they were quantized.

    The product is oneDNN's, because `torch._int_mm` is a slow scalar loop on an AVX2 machine.
    """

    def __init__(self, weight: Tensor, input_amax: Tensor) -> None:
        super().__init__()
        weight = weight.detach()
        self.smooth = (weight.abs().amax(dim=0).clamp(min=TINY) / input_amax.clamp(min=TINY)).sqrt()
        data, scales = quantize_weight(weight / self.smooth)
        zero_points = torch.zeros(len(data), dtype=torch.int64)
        self.packed = torch.ops.onednn.qlinear_prepack(data, None), scales, zero_points

    def forward(self, data: Tensor, scales: Tensor) -> Tensor:
        unsigned = data.view(torch.uint8) ^ ZERO_POINT
        y: Tensor = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, ZERO_POINT, *self.packed, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return y.mul_(scales)


def unfused_glu_quant(gate_up: Tensor, smooth: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = gate_up.chunk(2, dim=1)
    return quantize_rows(F.silu(gate).mul_(up).mul_(smooth))


class Int8FeedForward(nn.Module):
    def __init__(self, mlp: Any, input_amax: dict[nn.Module, Tensor]) -> None:
        super().__init__()
        gate_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        self.gate_up = Int8Linear(gate_up, input_amax[mlp.gate_proj])
        self.down = Int8Linear(mlp.down_proj.weight, input_amax[mlp.down_proj])
        self.glu_quant = gq.glu_quant

    def forward(self, x: Tensor) -> Tensor:
        gate_up = self.gate_up(*quantize_rows(x.flatten(0, -2) * self.gate_up.smooth))
        y: Tensor = self.down(*self.glu_quant(gate_up, smooth=self.down.smooth))
        return y.view(x.shape)


def calibrate(model: Any, token_ids: Tensor) -> dict[nn.Module, Tensor]:
    """The largest magnitude in each input channel of each linear layer."""
    input_amax = {}

    def record(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        input_amax[module] = inputs[0].flatten(0, -2).abs().amax(dim=0)

    hooks = [module.register_forward_pre_hook(record) for module in model.modules() if isinstance(module, nn.Linear)]
    model.model(token_ids)
    for hook in hooks:
        hook.remove()
    return input_amax


def convert(model: Any, calibration_ids: Tensor) -> None:
    if getattr(model.config, "hidden_act", None) != "silu" or getattr(model.config, "mlp_bias", False):
        raise SystemExit("This example needs a Llama-style model: SwiGLU feed-forward layers without biases.")
    input_amax = calibrate(model, calibration_ids)
    for layer in model.model.layers:
        layer.mlp = Int8FeedForward(layer.mlp, input_amax)


def evaluate(model: Any, token_ids: Tensor) -> tuple[float, float, float]:
    """The loss, and the median seconds of one pass: in the feed-forward layers, and in the whole model."""
    loss = float(model(token_ids, labels=token_ids, use_cache=False).loss)
    marks: list[float] = []
    hooks = [
        register(lambda *_: marks.append(time.perf_counter()))
        for layer in model.model.layers
        for register in (layer.mlp.register_forward_pre_hook, layer.mlp.register_forward_hook)
    ]
    whole = median_seconds(lambda: model(token_ids, use_cache=False, logits_to_keep=1), at_least=5.0)
    for hook in hooks:
        hook.remove()
    spans = torch.tensor(marks, dtype=torch.float64).view(-1, len(model.model.layers), 2).diff()
    return loss, float(spans[1:].sum(dim=1).median()), whole


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    args = parser.parse_args(argv)

    model, tokenizer = load_pretrained(AutoModelForCausalLM, args.model)
    calibration, text = (
        tokenizer(sample_text(name), return_tensors="pt").input_ids for name in ("calibration", "evaluation")
    )
    print(describe_machine())
    print(f"{args.model}, reading {text.numel()} tokens in one pass")
    print(f"{'feed-forward':22}{'loss':>8}{'perplexity':>12}{'feed-forward ms':>17}{'model ms':>10}")

    def show(recipe: str) -> None:
        loss, inner, whole = evaluate(model, text)
        print(f"{recipe:22}{loss:8.4f}{math.exp(loss):12.2f}{inner * 1e3:17.0f}{whole * 1e3:10.0f}", flush=True)

    show("float32")
    convert(model, calibration)
    for recipe, step in (("W8A8, eager PyTorch", unfused_glu_quant), ("W8A8, glu_quant", gq.glu_quant)):
        for layer in model.model.layers:
            layer.mlp.glu_quant = step
        show(recipe)


if __name__ == "__main__":
    main()
