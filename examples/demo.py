"""Both operators on a model-sized input, beside the same work in eager PyTorch."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from measure import describe_machine, dual_axis_snr_db, gigabytes, median_seconds, snr_db
from torchao.prototype.mx_formats.mx_tensor import to_mx

import gatequant as gq


def swiglu(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, dim=1)
    return F.silu(gate) * up


def geglu(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, dim=1)
    return F.gelu(gate, approximate="tanh") * up


def unfused_dual_axis(x: torch.Tensor) -> object:
    hidden = swiglu(x)
    return to_mx(hidden, torch.float8_e4m3fn, 32), to_mx(hidden.t().contiguous(), torch.float8_e4m3fn, 32)


def unfused_gate_gelu(x: torch.Tensor, scale: torch.Tensor) -> object:
    return (geglu(x) * scale).round_().clamp_(-128, 127).to(torch.int8)


def print_speed(fused: Callable[..., Any], unfused: Callable[[], object], out: object, moved_gb: float) -> None:
    reusing = median_seconds(partial(fused, out=out))
    allocating, pytorch = median_seconds(fused), median_seconds(unfused)
    print(f"  with out=     {reusing * 1e3:8.2f} ms  {moved_gb / reusing:.1f} GB/s read and written")
    print(f"  new outputs   {allocating * 1e3:8.2f} ms  {pytorch / allocating:.0f}x eager PyTorch")
    print(f"  eager PyTorch {pytorch * 1e3:8.2f} ms")


def show_dual_axis(x: torch.Tensor) -> None:
    print("\nswiglu_mx_quant_with_dual_axis: bfloat16 to MXFP8 (E4M3), along rows and down columns")
    fused = partial(gq.swiglu_mx_quant_with_dual_axis, x, dst_type="e4m3")
    result = fused()
    print_speed(fused, partial(unfused_dual_axis, x), result, gigabytes([x, *result]))
    by_row, by_col = dual_axis_snr_db(swiglu(x.float()), result, "e4m3")
    print(f"  signal to noise: {by_row:.1f} dB along rows, {by_col:.1f} dB down columns")


def show_gate_gelu(x: torch.Tensor) -> None:
    print("\ngate_gelu_quant: float16 to INT8, with a scale for each column")
    exact = geglu(x.float())
    scale = 127 / exact.abs().amax(dim=0)
    fused = partial(gq.gate_gelu_quant, x, scale)
    result = fused()
    print_speed(fused, partial(unfused_gate_gelu, x, scale), result, gigabytes([x, result]))
    print(f"  signal to noise: {snr_db(exact, result / scale):.1f} dB")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096, help="rows (default: %(default)s)")
    parser.add_argument("--hidden", type=int, default=7168, help="output columns (default: %(default)s)")
    args = parser.parse_args(argv)
    if any(size <= 0 or size % 32 for size in (args.tokens, args.hidden)):
        parser.error("the PyTorch form needs sizes that are positive multiples of 32")

    torch.manual_seed(0)
    x = torch.randn(args.tokens, 2 * args.hidden)
    print(describe_machine())
    print(f"x is [{args.tokens}, 2 x {args.hidden}], normally distributed")
    show_dual_axis(x.bfloat16())
    show_gate_gelu(x.half())


if __name__ == "__main__":
    main()
