from pathlib import Path

import torch

import gatequant as gq

ROWS, COLS, ENDS = 100, 96, [44, 44, 100]


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def raw_dump(inputs, **options):
    result = gq.swiglu_mx_quant_with_dual_axis(inputs["x"], ENDS, **options)
    return {name: tensor.view(torch.uint8) for name, tensor in result._asdict().items()}


def verdict(out):
    """`compare`'s last lines: the verdict, then its causes."""
    lines = [line.strip() for line in out.splitlines()]
    return lines[next(index for index, line in enumerate(lines) if line.startswith(("PASS:", "FAIL:"))) :]
