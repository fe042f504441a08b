"""Times every call on a GPU, beside a copy, an empty kernel, eager PyTorch and torch.compile."""

import argparse
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import calls
import torch
from cases import DEFAULTS, HEADLINE, SCHEMES, Case
from peers import peers
from timing import Call, median_seconds

SHAPES = [(16384, 7168), (65536, 2048)]
FEW_ROWS = [1, 8, 64]
LAUNCHES_IN_A_GRAPH = 100


def seconds_each(rotation: Sequence[Call], device: str) -> float:
    """Replayed from a graph, so that the host's time does not count."""

    def run_all() -> None:
        for call in rotation:
            call()

    if device == "cpu":
        return median_seconds(run_all, 0) / len(rotation)
    run_all()  # compiles, which cannot happen during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_all()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds: list[float] = list(map(torch.cuda.Event.elapsed_time, events, events[1:]))
    return statistics.median(milliseconds) / 1e3 / len(rotation)


def with_outputs(case: Case, inputs: list[torch.Tensor]) -> Call:
    call = calls.bind(case, inputs)
    return partial(call, out=call())


def large_cases(shapes: Sequence[tuple[int, int]]) -> Iterator[Case]:
    for rows, cols in shapes:
        yield from (case.at(rows, cols) for case in DEFAULTS.values() if case.call != "glu_mx")
        for case in (
            replace(HEADLINE, dtype="float16"),
            replace(HEADLINE, fmt="e2m1"),
            replace(HEADLINE, groups=256),
            Case("glu_mx", variant="gpt-oss"),
            Case("glu_mx", layout="gemm"),
            Case("glu_mx", layout="gemm", groups=256),
            Case("backward", layout="gemm", groups=256),
            Case("glu_quant", variant="blocked"),
            *SCHEMES,
            Case("glu_mx", fmt="nvfp4", layout="gemm"),
            Case("glu_mx", fmt="fp8_block", layout="gemm"),
            Case("backward", fmt="nvfp4", layout="gemm", rounding="stochastic", variant="hadamard"),
            Case("mx", fmt="nvfp4", layout="gemm", variant="square"),
            Case("mx", fmt="fp8_block", layout="gemm", variant="square"),
            Case("mx", fmt="nvfp4", axes="row", variant="search"),
            Case("dequantize", fmt="nvfp4", axes="row"),
        ):
            yield case.at(rows, cols)
        yield HEADLINE.at(rows + 1, cols + 2)


def large_row(case: Case, device: str, cache_bytes: int) -> str:
    first = calls.make_inputs(case, device)
    moved = calls.bytes_moved(case, first)
    count = max(2, math.ceil(4 * cache_bytes / moved))
    inputs = [first, *(calls.make_inputs(case, device) for _ in range(count - 1))]
    halves = [torch.zeros(2, moved // 512 * 256, dtype=torch.uint8, device=device) for _ in inputs]
    copy = seconds_each([partial(both[0].copy_, both[1]) for both in halves], device)
    ours = seconds_each([with_outputs(case, one) for one in inputs], device)
    cells = [f"`{case}`", f"{ours * 1e6:.0f}", f"{moved / ours / 1e9:.0f}", f"{copy / ours:.0%}", "", ""]
    if case == DEFAULTS[case.call].at(case.rows, case.cols) and case.rows % 32 == 0:
        forms = [peers(case, one) for one in inputs]
        cells[-2:] = [f"{seconds_each([one[name] for one in forms], device) / ours:.1f}" for name in forms[0]]
    return f"| {' | '.join(cells)} | |"


def small_row(case: Case, device: str) -> str:
    ours = seconds_each([with_outputs(case, calls.make_inputs(case, device))] * LAUNCHES_IN_A_GRAPH, device)
    nothing = torch.zeros(1).zero_ if device == "cpu" else partial(torch.cuda._sleep, 0)
    empty = seconds_each([nothing] * LAUNCHES_IN_A_GRAPH, device)
    return f"| `{case}` | {ours * 1e6:.1f} | | | | | {ours / empty:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU with small shapes, to try the script")
    if parser.parse_args().rehearse:
        device, name, cache_bytes, shapes = "cpu", "A rehearsal on the CPU, whose figures mean nothing", 0, [(256, 256)]
    else:
        properties = torch.cuda.get_device_properties(0)
        device, name, cache_bytes, shapes = "cuda", properties.name, properties.L2_cache_size, SHAPES

    print(f"{name}, torch {torch.__version__}\n")
    print("| case | µs | GB/s | of a copy | x eager | x compiled | empty kernels |\n|---|--:|--:|--:|--:|--:|--:|")
    for case in large_cases(shapes):
        print(large_row(case, device, cache_bytes), flush=True)
    for call in ("dual_axis", "gate_gelu", "glu_quant"):
        for rows in FEW_ROWS:
            print(small_row(DEFAULTS[call].at(rows, 7168), device), flush=True)


if __name__ == "__main__":
    main()
