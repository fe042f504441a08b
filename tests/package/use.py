"""What a user does after installing: both operators, on NumPy arrays and on torch tensors if there is torch."""

import hashlib
import importlib.util

import numpy as np
from safetensors.numpy import save_file

import gatequant as gq


def both_operators(x, scale):
    return gq.gate_gelu_quant(x, scale), *gq.swiglu_mx_quant_with_dual_axis(x, [44, 300], dst_type="e4m3")


def digest(arrays):
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


x = (np.arange(300 * 512).reshape(300, 512) * 37 % 1009 / 64 - 8).astype(np.float16)
scale = np.full(256, 3, np.float32)
expected = digest(both_operators(x, scale))
save_file({"x": x}, "x.safetensors")

if importlib.util.find_spec("torch"):
    import torch

    for run in (both_operators, torch.compile(both_operators, fullgraph=True)):
        tensors = run(torch.from_numpy(x), torch.from_numpy(scale))
        assert digest(tensor.view(torch.uint8).numpy() for tensor in tensors) == expected

print(gq.cpu_isa(), expected)
