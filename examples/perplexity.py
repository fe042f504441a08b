"""A language model's perplexity in every format: with its weights quantized, and with its activations too.

The text is the language reference that comes with Python, unless another is given.
"""

import argparse
import copy
import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from measure import describe_machine
from pretrained import load_pretrained
from torch import Tensor
from transformers import AutoModelForCausalLM

import gatequant as gq

FORMATS = ("mxfp8", "fp8_block", "mxfp6", "nvfp4", "mxfp4", "fp8", "int8")
WINDOW = 512


def windows_of(tokenizer: Any, path: Path | None, tokens: int) -> list[Tensor]:
    """Spread evenly over the text."""
    text = path.read_text(encoding="utf-8-sig") if path else " ".join("\n".join(topics.values()).split())
    windows = [part for part in tokenizer(text, return_tensors="pt").input_ids.split(WINDOW, dim=1) if part.numel() > 1]
    if not windows:
        raise SystemExit(f"{path} has too little text")
    count = math.ceil(tokens / WINDOW)
    return windows[:: max(1, len(windows) // count)][:count]


@torch.no_grad()
def perplexity(model: Any, windows: list[Tensor]) -> float:
    losses = [
        F.cross_entropy(model(ids, use_cache=False).logits[0, :-1].float(), ids[0, 1:], reduction="none")
        for ids in windows
    ]
    return float(torch.cat(losses).mean().exp())


def torchao_rounding(fmt: str) -> Callable[[Tensor, bool], Tensor]:
    """A matrix after torchao has quantized and dequantized it. The flag says whether it is a weight."""
    from torchao.prototype.mx_formats.constants import DTYPE_FP6_E2M3
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    from torchao.quantization import Float8Tensor, Int8Tensor, PerBlock, PerRow

    def quantize(v: Tensor, is_weight: bool) -> Any:
        if fmt == "nvfp4":
            return NVFP4Tensor.to_nvfp4(v, per_tensor_scale=per_tensor_amax_to_scale(v.abs().max()))
        if fmt == "fp8_block":
            whole_blocks = F.pad(v, (0, -v.shape[1] % 128, 0, -v.shape[0] % 128))
            return Float8Tensor.from_hp(whole_blocks, granularity=PerBlock([128 if is_weight else 1, 128]))
        if fmt in ("fp8", "int8"):
            return (Float8Tensor if fmt == "fp8" else Int8Tensor).from_hp(v, granularity=PerRow())
        element = {"mxfp8": torch.float8_e4m3fn, "mxfp6": DTYPE_FP6_E2M3, "mxfp4": torch.float4_e2m1fn_x2}[fmt]
        return MXTensor.to_mx(v, element, 32, ScaleCalculationMode.RCEIL)

    return lambda v, is_weight: quantize(v, is_weight).dequantize(v.dtype)[: v.shape[0], : v.shape[1]]


@torch.no_grad()
def by_torchao(model: Any, converted: Any, fmt: str, activations: bool) -> Any:
    """A copy of `model` in which torchao quantizes the linear layers that `converted` has quantized."""
    model, rounded = copy.deepcopy(model), torchao_rounding(fmt)
    for name, ours in converted.named_modules():
        if isinstance(ours, gq.nn.Linear):
            layer = model.get_submodule(name)
            layer.weight.copy_(rounded(layer.weight, True))
            if activations:
                layer.register_forward_pre_hook(lambda _, args: rounded(args[0][0], False)[None])
    return model


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=2048, help="default: %(default)s")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--only", choices=("mlp", "all"), default="all", help="default: %(default)s")
    settings = parser.add_mutually_exclusive_group()
    settings.add_argument("--scale-rule", help="in place of each block format's default")
    settings.add_argument("--torchao", action="store_true", help="use torchao's settings, and print its result too")
    args = parser.parse_args(argv)
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")

    model, tokenizer = load_pretrained(AutoModelForCausalLM, args.model, torch.bfloat16)
    windows = windows_of(tokenizer, args.text, args.tokens)
    print(describe_machine())
    print(f"{args.model}, only={args.only}: {sum(ids.numel() for ids in windows)} tokens, {WINDOW} at a time")
    print(f"{'format':10}{'weights':>26}{'weights and activations':>26}")
    print(f"{'bfloat16':10}{perplexity(model, windows):26.2f}", flush=True)
    for fmt in args.formats:
        options: dict[str, Any] = {"mode": "serve"}
        if fmt not in ("fp8", "int8"):
            options = {"scale_rule": args.scale_rule} if args.scale_rule or args.torchao else {}
            options |= {"amax": "tensor"} if args.torchao and fmt == "nvfp4" else {}
        options |= {"only": args.only, "verbose": False}
        cells = []
        for activations in (False, True):
            converted = gq.nn.convert(copy.deepcopy(model), fmt, activations=activations, **options)
            cells.append(f"{(ours := perplexity(converted, windows)):.2f}")
            if args.torchao:
                theirs = perplexity(by_torchao(model, converted, fmt, activations), windows)
                cells[-1] += f" ({theirs:.2f}, {ours / theirs - 1:+.1%})"
        print(f"{fmt:10}" + "".join(f"{cell:>26}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
