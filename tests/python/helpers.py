"""Inputs and comparisons that the tests share."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import torch

import gatequant as gq

FORMATS = ["e4m3", "e5m2", "e2m1", "e1m2"]
SCALE_RULES = ["rceil", "floor", "ceil", "even"]
LAYOUTS = ["plain", "paired", "gemm"]
ACTIVATIONS = list(gq._native.operators["glu_quant"].words("activation"))
GATES = ["left", "right", "interleaved"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
RECIPES = [
    *(dict(fmt=fmt, square=square) for fmt in ("mxfp8", "mxfp6", "nvfp4", "fp8_block") for square in (False, True)),
    dict(fmt="nvfp4", amax="group", rounding="stochastic", seed=3),
    dict(fmt="nvfp4", scale_rule="search"),
    dict(fmt="mxfp4", scale_rule="search"),
    dict(fmt="fp8_block", scale_rule="rceil"),
]
GPT_OSS = dict(gate="interleaved", alpha=1.702, limit=7.0, up_bias=1.0)


def randn(*shape, dtype=torch.bfloat16, seed=0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 2).to(dtype)


def wide(rows, cols, dtype=torch.bfloat16, seed=0):
    """Values over many binades, so that scales differ and elements underflow."""
    exponents = torch.randint(-14, 6, (rows, cols), generator=torch.Generator().manual_seed(seed + 1))
    return torch.ldexp(randn(rows, cols, dtype=torch.float32, seed=seed), exponents).to(dtype)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def to_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return raw(tensor).numpy().view(getattr(ml_dtypes, name, name)).reshape(tensor.shape)


def raw(array):
    """The bytes of a torch tensor or NumPy array, in row-major order."""
    if isinstance(array, np.ndarray):
        return torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
    tensor = array.detach().view(torch.uint8) if array.itemsize == 1 else array.detach()
    return tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def arrays(result):
    """Every output of any call."""
    if isinstance(result, gq.MxTensor):
        padded_ends = None if result.unpadded_ends is None else result.group_ends
        result = (result.data, result.scales, padded_ends, result.amax, result.global_scale)
    if isinstance(result, gq.MxPair):
        result = (result.row, result.col, result.row_weight_grad)
    if isinstance(result, (tuple, list)):
        return [array for part in result if part is not None for array in arrays(part)]
    return [result]


def assert_same(actual, expected):
    for index, (a, b) in enumerate(zip(arrays(actual), arrays(expected), strict=True)):
        assert tuple(a.shape) == tuple(b.shape), f"output {index}"
        assert torch.equal(raw(a), raw(b)), f"output {index}"


def poison(result):
    for array in arrays(result):
        if isinstance(array, np.ndarray):
            array.view(f"i{array.itemsize}").fill(-1)
        else:
            array.view(torch.int8 if array.itemsize == 1 else torch.int32).fill_(-1)
    return result


def run_python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def per_row(x):
    return x.reshape(-1, x.shape[-1])[:, 0].float().abs() + 0.5


def per_column(x):
    return x.reshape(-1, x.shape[-1])[0, : x.shape[-1] // 2].float().abs() + 0.5


# One call of each kind on a torch `x` and group `ends`: a function, its tensors and its options.
CALLS = {
    "gate_gelu": lambda x, ends: (gq.gate_gelu_quant, [x, per_column(x)], dict(constrain=True, clamp_value=3.0)),
    "dual_axis": lambda x, ends: (gq.swiglu_mx_quant_with_dual_axis, [x], dict(dst_type="e4m3")),
    "dual_axis_groups": lambda x, ends: (gq.swiglu_mx_quant_with_dual_axis, [x, ends], dict(dst_type=40)),
    "mx_row": lambda x, ends: (gq.mx_quant, [x], dict(axes="row", fmt="e1m2", rounding="round")),
    "mx_gemm": lambda x, ends: (gq.mx_quant, [x], dict(layout="gemm", fmt="e5m2")),
    "glu_mx": lambda x, ends: (gq.glu_mx_quant, [x], dict(layout="gemm", group_ends=ends, **GPT_OSS)),
    "backward": lambda x, ends: (
        gq.glu_backward_mx_quant,
        [x[..., x.shape[-1] // 2 :], x],
        dict(activation="gelu", row_weight=per_row(x), group_ends=ends),
    ),
    "glu_quant": lambda x, ends: (gq.glu_quant, [x], dict(smooth=per_column(x))),
    "glu_quant_blocks": lambda x, ends: (gq.glu_quant, [x], dict(fmt="e4m3", block=128)),
    "quant": lambda x, ends: (gq.quant, [x], dict(fmt="e4m3")),
    "nvfp4": lambda x, ends: (
        gq.glu_mx_quant,
        [x],
        dict(fmt="nvfp4", layout="gemm", group_ends=ends, amax="group", hadamard=True, rounding="stochastic", seed=5),
    ),
    "nvfp4_given": lambda x, ends: (gq.mx_quant, [x], dict(fmt="nvfp4", amax=per_column(x)[:1], square=True)),
    "fp8_block": lambda x, ends: (gq.mx_quant, [x], dict(fmt="fp8_block", layout="gemm")),
    "mxfp6": lambda x, ends: (gq.mx_quant, [x], dict(fmt="mxfp6", axes="col", scale_rule="search")),
    "pair": lambda x, ends: (
        lambda gate, up, **options: gq.glu_mx_quant((gate, up), **options),
        x.chunk(2, -1),
        dict(activation="relu2", group_ends=ends // 2, allow_unused_rows=True),
    ),
}


def call(name, x, ends, convert=lambda tensor: tensor, **extra):
    function, tensors, options = CALLS[name](x, ends)
    options = {key: convert(value) if isinstance(value, torch.Tensor) else value for key, value in options.items()}
    return function(*map(convert, tensors), **options, **extra)
