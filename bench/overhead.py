"""What a call costs beyond its kernel: on a tiny input, between matrix products, and with fresh outputs.

python bench/overhead.py
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from calls import as_numpy
from timing import Call, race

import gatequant as gq

MODEL_WIDTH = 512


def tiny_calls(x: Any, grad: Any, scale: Any) -> dict[str, Call]:
    return {
        "gate_gelu_quant": lambda: gq.gate_gelu_quant(x, scale),
        "swiglu_mx_quant_with_dual_axis": lambda: gq.swiglu_mx_quant_with_dual_axis(x),
        "mx_quant": lambda: gq.mx_quant(x),
        "glu_mx_quant": lambda: gq.glu_mx_quant(x),
        "glu_backward_mx_quant": lambda: gq.glu_backward_mx_quant(grad, x),
        "glu_quant": lambda: gq.glu_quant(x),
    }


def tiny_input() -> None:
    x = torch.randn(1, 128).bfloat16()
    grad, scale = x[:, :64], torch.ones(64)
    array = as_numpy(x)
    with_torch = race({"add": lambda: torch.add(grad, grad)} | tiny_calls(x, grad, scale), 0.01, 15)
    with_numpy = race(tiny_calls(array, array[:, :64], scale.numpy()), 0.01, 15)
    add = with_torch["add"]
    print(f"1 x 64, where torch.add takes {add * 1e6:.2f} us")
    for name, seconds in with_numpy.items():
        ours = with_torch[name]
        print(f"  {name:31} torch {ours * 1e6:5.2f} us ({ours / add:.1f}x)   NumPy {seconds * 1e6:5.2f} us")


def step_seconds(steps: list[Call]) -> list[float]:
    times = []
    for step in steps:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return times


def between_products(rows: int, cols: int, operator: Callable[[torch.Tensor], object], name: str) -> None:
    """The products are float32, since bfloat16 ones are emulated on most CPUs, and a cast follows the first.

    Alone, the operator follows the same cast, and a read of the weights that leaves the caches as cold.
    """
    tokens, hidden = torch.randn(rows, MODEL_WIDTH), torch.randn(rows, cols)
    up, down = torch.randn(MODEL_WIDTH, 2 * cols) / MODEL_WIDTH**0.5, torch.randn(cols, MODEL_WIDTH)
    wide = tokens @ up
    x, y = wide.bfloat16(), hidden @ down
    first, second = partial(torch.mm, tokens, up, out=wide), partial(torch.mm, hidden, down, out=y)
    cast, ours = partial(x.copy_, wide), partial(operator, x)
    sequences: list[list[Call]] = [[first, cast, ours, second], [first, cast, second], [down.sum, up.sum, cast, ours]]
    samples = [[step_seconds(steps) for steps in sequences] for _ in range(max(15, 8192 // rows))]
    model, products, alone = (
        [statistics.median(step) for step in zip(*runs, strict=True)] for runs in zip(*samples, strict=True)
    )
    print(
        f"  {name:10} {rows:5} x {cols}: {model[2] * 1e6:6.0f} us, {model[2] / alone[3]:.2f}x its time alone; "
        f"products {(model[0] + model[3]) / (products[0] + products[2]):.2f}x their time alone"
    )


def fresh_outputs() -> None:
    x = torch.randn(8192, 2 * 7168, dtype=torch.bfloat16)
    array = as_numpy(x)
    print("8192 x 7168, dual-axis, default allocator")
    matrix: Any
    for host, matrix in (("torch", x), ("NumPy", array)):
        call = partial(gq.swiglu_mx_quant_with_dual_axis, matrix, dst_type="e4m3")
        seconds = race({"fresh": call, "reused": partial(call, out=call())}, 0.1, 5)
        print(f"  {host}: fresh outputs {seconds['fresh'] * 1e3:.1f} ms, with out= {seconds['reused'] * 1e3:.1f} ms")


def main() -> None:
    print(f"{gq.cpu_isa()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    tiny_input()
    print("Between two matrix products")
    for rows, cols in ((64, 2048), (512, 2048), (2048, 2048)):
        between_products(rows, cols, partial(gq.swiglu_mx_quant_with_dual_axis, dst_type="e4m3"), "dual-axis")
        between_products(rows, cols, partial(gq.gate_gelu_quant, scale=torch.ones(cols)), "GeGLU")
    fresh_outputs()


if __name__ == "__main__":
    main()
