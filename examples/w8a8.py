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
from measure import describe_machine, median_seconds, sample_text
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import gatequant as gq

TINY = 1e-8


def quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scales = matrix.abs().amax(dim=1, keepdim=True).clamp_(min=TINY) / 127
    return (matrix / scales).round_().to(torch.int8), scales


class Int8Linear(nn.Module):
    """Takes INT8 rows that were multiplied by `smooth` before they were quantized."""

    def __init__(self, weight: Tensor, input_amax: Tensor) -> None:
        super().__init__()
        weight = weight.detach().float()
        self.smooth = (weight.abs().amax(dim=0).clamp(min=TINY) / input_amax.clamp(min=TINY)).sqrt()
        data, scales = quantize_rows(weight / self.smooth)
        self.weight, self.weight_scales = data.T, scales.T

    def forward(self, data: Tensor, scales: Tensor) -> Tensor:
        sums = torch._int_mm(data, self.weight)
        # In place: a float32 takes an int32's room.
        return sums.view(torch.float32).copy_(sums).mul_(scales).mul_(self.weight_scales)


class Int8FeedForward(nn.Module):
    def __init__(self, mlp: Any, input_amax: dict[nn.Module, Tensor]) -> None:
        super().__init__()
        gate_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        self.gate_up = Int8Linear(gate_up, input_amax[mlp.gate_proj])
        self.down = Int8Linear(mlp.down_proj.weight, input_amax[mlp.down_proj])

    def forward(self, x: Tensor) -> Tensor:
        gate_up = self.gate_up(*quantize_rows(x.flatten(0, -2) * self.gate_up.smooth))
        y: Tensor = self.down(*gq.glu_quant(gate_up, smooth=self.down.smooth))
        return y.view(x.shape).to(x.dtype)


def calibrate(model: Any, token_ids: Tensor) -> dict[nn.Module, Tensor]:
    """The largest magnitude in each input channel of each linear layer."""
    input_amax = {}

    def record(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        input_amax[module] = inputs[0].flatten(0, -2).abs().amax(dim=0).float()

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
    whole = median_seconds(lambda: model(token_ids, use_cache=False, logits_to_keep=1), at_least=1.0)
    for hook in hooks:
        hook.remove()
    spans = torch.tensor(marks, dtype=torch.float64).view(-1, len(model.model.layers), 2).diff()
    return loss, float(spans[1:].sum(dim=1).median()), whole


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    args = parser.parse_args(argv)
    logging.set_verbosity_error()
    logging.disable_progress_bar()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    calibration, text = (
        tokenizer(sample_text(name), return_tensors="pt").input_ids for name in ("calibration", "evaluation")
    )
    print(describe_machine())
    print(f"{args.model}, reading {text.numel()} tokens in one pass")
    print(f"{'model':10}{'feed-forward':14}{'loss':>8}{'perplexity':>12}{'feed-forward ms':>17}{'model ms':>10}")
    for dtype in ("float32", "bfloat16"):
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        for recipe in (dtype, "W8A8"):
            if recipe == "W8A8":
                convert(model, calibration)
            loss, inner, whole = evaluate(model, text)
            print(f"{dtype:10}{recipe:14}{loss:8.4f}{math.exp(loss):12.2f}{inner * 1e3:17.0f}{whole * 1e3:10.0f}")


if __name__ == "__main__":
    main()
