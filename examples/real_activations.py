"""Both operators, and every format, on the feed-forward pre-activations of real models from Hugging Face.

Each model reads a text. Every layer's gate and up projections are captured and stacked, one layer a group,
as the experts of a mixture would be. Errors are measured for each layer, against float32.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from measure import describe_machine, gigabytes, median_seconds, sample_text, snr_db
from pretrained import load_pretrained
from torch import Tensor, nn
from transformers import AutoModel

import gatequant as gq

PROJECTIONS = [("gate_proj", "up_proj"), ("wi_0", "wi_1")]  # as Llama and T5 name them
DUAL_AXIS_MODES = [("e4m3", 0), ("e4m3", 1), ("e5m2", 0), ("e5m2", 1), ("e2m1", 0), ("e1m2", 0)]
FORMATS: list[dict[str, Any]] = [
    *({"fmt": fmt} for fmt in ("fp8_block", "e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "e1m2")),
    {"fmt": "e2m1", "scale_rule": "even"},
    {"fmt": "e2m1", "scale_rule": "search"},
    {"fmt": "nvfp4", "amax": "group"},
    {"fmt": "nvfp4", "amax": "group", "scale_rule": "search"},
    {"fmt": "nvfp4", "amax": "group", "rounding": "stochastic", "seed": 0},
    {"fmt": "nvfp4", "amax": "group", "layout": "gemm", "hadamard": True},
]


@torch.no_grad()
def capture(model: nn.Module, token_ids: Tensor) -> Tensor:
    """float32 [layers, tokens, 2N], with the gate on the left."""
    layers: list[Tensor] = []

    def record(gate: nn.Module, up: nn.Module, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layers.append(torch.cat([gate(inputs[0]), up(inputs[0])], dim=-1).flatten(0, -2))

    hooks = [
        module.register_forward_pre_hook(partial(record, getattr(module, gate), getattr(module, up)))
        for module in model.modules()
        for gate, up in PROJECTIONS
        if hasattr(module, gate)
    ]
    if not hooks:
        raise SystemExit(f"{type(model).__name__} has no feed-forward layer with projections named {PROJECTIONS}")
    model(token_ids)
    for hook in hooks:
        hook.remove()
    return torch.stack(layers)


def speed(call: Callable[[], object], moved: list[Tensor]) -> str:
    seconds = median_seconds(call)
    return f"{seconds * 1e3:7.2f}{gigabytes(moved) / seconds:7.1f}"


def quality(exact: Tensor, decoded: Tensor) -> str:
    """The median layer's signal-to-noise ratio, and the worst layer's."""
    ratios = [snr_db(*layer) for layer in zip(exact, decoded.view(exact.shape), strict=True)]
    return f"{statistics.median(ratios):10.1f} ({min(ratios):4.1f})"


def show_swiglu(captured: Tensor) -> None:
    gate, up = captured.chunk(2, dim=-1)
    exact = F.silu(gate) * up
    layers, tokens, cols = exact.shape
    x, ends = captured.flatten(0, 1).bfloat16(), torch.arange(1, layers + 1) * tokens
    print(f"{'swiglu_mx_quant_with_dual_axis':32}{'ms':>7}{'GB/s':>7}{'dB, rows':>17}{'dB, columns':>17}")
    for fmt, scale_alg in DUAL_AXIS_MODES:
        call = partial(gq.swiglu_mx_quant_with_dual_axis, x, ends, dst_type=fmt, scale_alg=scale_alg)
        y = call()
        by_row = gq.MxTensor(y.y1, y.mx_scale1, (len(x), cols), fmt, "row", "paired", ends).dequantize()
        by_col = gq.MxTensor(y.y2, y.mx_scale2, (len(x), cols), fmt, "col", "paired", ends).dequantize()
        timing = speed(partial(call, out=y), [x, *y])
        print(f"{f'  {fmt}, scale_alg={scale_alg}':32}{timing}{quality(exact, by_row)}{quality(exact, by_col)}")

    print(f"{'glu_mx_quant':32}{'ms':>7}{'GB/s':>7}{'dB, rows':>17}{'dB, columns':>17}")
    for options in FORMATS:
        quantize = partial(gq.glu_mx_quant, x, group_ends=ends, **options)
        pair = quantize()
        sides = [side for side in pair if side is not None]
        timing = speed(partial(quantize, out=pair), [x, *(part for side in sides for part in (side.data, side.scales))])
        words = [options[key] for key in ("fmt", "scale_rule", "rounding") if key in options]
        name = ", ".join(words + ["hadamard"] * ("hadamard" in options))
        print(f"  {name:30}{timing}{''.join(quality(exact, side.dequantize()) for side in sides)}")


def show_geglu(captured: Tensor) -> None:
    gate, up = captured.chunk(2, dim=-1)
    exact = F.gelu(gate, approximate="tanh") * up
    scales = 127 / exact.abs().amax(dim=1, keepdim=True).clamp(min=1e-12)
    print(f"{'gate_gelu_quant':32}{'ms':>7}{'GB/s':>7}{'dB':>17}")
    for dtype in (torch.float16, torch.bfloat16):
        x, y = captured.to(dtype), torch.empty(exact.shape, dtype=torch.int8)

        def every_layer(x: Tensor = x, y: Tensor = y) -> None:  # each has its own scales
            for layer, scale, out in zip(x, scales, y, strict=True):
                gq.gate_gelu_quant(layer, scale[0], out=out)

        timing = speed(every_layer, [x, y])
        print(f"{'  int8 from ' + str(dtype).removeprefix('torch.'):32}{timing}{quality(exact, y / scales)}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--geglu", default="google/flan-t5-small", help="name or folder (default: %(default)s)")
    parser.add_argument("--swiglu", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    args = parser.parse_args(argv)

    print(describe_machine())
    print("Signal-to-noise ratios are the median layer's, with the worst layer's in brackets.")
    for name, show in ((args.geglu, show_geglu), (args.swiglu, show_swiglu)):
        model, tokenizer = load_pretrained(AutoModel, name)
        text = tokenizer(sample_text("evaluation"), return_tensors="pt", truncation=True, max_length=500)
        captured = capture(model.get_encoder() if model.config.is_encoder_decoder else model, text.input_ids)
        layers, tokens, width = captured.shape
        print(f"\n{name}: {layers} layers of [{tokens}, 2 x {width // 2}]")
        show(captured)


if __name__ == "__main__":
    main()
