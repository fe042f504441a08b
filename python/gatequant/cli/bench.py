"""Time both operators on this CPU, at your shapes."""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import gatequant as gq
from gatequant.cli.console import CommandError
from gatequant.cli.files import Array
from gatequant.cli.operators import format_name

SAMPLE_VALUES = 1_000_003  # repeated to fill x; prime, so that rows differ
LINE = "{:>14}  {:8}  {:8}  {:6}  {:>12}  {:>7}  {:>15}"


def shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9][0-9]*)[xX]([1-9][0-9]*)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f'"{text}" is not two positive numbers such as 4096x7168')
    return int(match[1]), int(match[2])


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f'"{text}" is not a positive whole number')
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="+", type=shape, metavar="MxN", help="rows, and output columns: x is [M, 2N]")
    parser.add_argument("--operator", choices=["geglu", "swiglu"], help="default: both")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="default: %(default)s")
    parser.add_argument("--dst-type", action="append", type=format_name, help="may be repeated (default: e4m3)")
    parser.add_argument("--groups", type=positive, metavar="G", help="split swiglu's rows into G ragged groups")
    parser.add_argument("--ms", type=positive, default=300, help="milliseconds for each figure (default: %(default)s)")
    parser.set_defaults(main=main)


def median_seconds(call: Callable[[], object], milliseconds: int) -> float:
    samples: list[float] = []
    deadline = time.perf_counter() + milliseconds / 1e3
    while len(samples) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def calls(x: Array, args: argparse.Namespace) -> Iterator[tuple[str, str, Callable[..., Any]]]:
    if args.operator != "swiglu":
        yield "geglu", "int8", partial(gq.gate_gelu_quant, x, np.full(x.shape[1] // 2, 20, np.float32))
    if args.operator != "geglu":
        cuts = np.random.default_rng(0).integers(0, len(x) + 1, (args.groups or 1) - 1)
        ends = np.append(np.sort(cuts), len(x)) if args.groups else None
        for fmt in args.dst_type or ["e4m3"]:
            yield "swiglu", fmt, partial(gq.swiglu_mx_quant_with_dual_axis, x, ends, dst_type=fmt)


def main(args: argparse.Namespace) -> int:
    if args.operator == "geglu" and (args.dst_type or args.groups):
        raise CommandError("--dst-type and --groups belong to swiglu, which --operator geglu leaves out")
    sample = np.random.default_rng(0).standard_normal(SAMPLE_VALUES).astype(args.dtype)
    print(f"gatequant {gq.__version__}, {gq.cpu_isa()}, {gq.default_workers()} threads")
    print(LINE.format("M x N", "operator", "input", "output", "us with out=", "GB/s", "us, new outputs"))
    for rows, cols in args.shapes:
        x = np.empty((rows, 2 * cols), args.dtype)
        x.flat[:] = sample  # repeats it
        for operator, fmt, call in calls(x, args):
            out = call()
            moved = x.nbytes + sum(array.nbytes for array in (out if isinstance(out, tuple) else [out]))
            reusing, allocating = (median_seconds(form, args.ms) for form in (partial(call, out=out), call))
            figures = (f"{figure:,.1f}" for figure in (reusing * 1e6, moved / reusing / 1e9, allocating * 1e6))
            print(LINE.format(f"{rows}x{cols}", operator, args.dtype, fmt, *figures), flush=True)
    return 0
