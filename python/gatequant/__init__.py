"""Fused gated-activation and quantization kernels, for torch tensors and NumPy arrays."""

import importlib
from typing import TYPE_CHECKING

from gatequant import _hosts, _native
from gatequant._mx import fake_quant, glu_backward_mx_quant, glu_mx_quant, mx_quant
from gatequant._native import built_with_cuda, cpu_isa, default_workers
from gatequant._operators import (
    gate_gelu_quant,
    glu_quant,
    quant,
    swiglu_mx_quant_with_dual_axis,
)
from gatequant._results import DualAxis, MxPair, MxTensor, ScaledRows

if not _hosts.WHY_NO_TORCH:
    from gatequant import _pytree  # noqa: F401  (registers the result types with torch)

__all__ = [
    "DualAxis",
    "MxPair",
    "MxTensor",
    "ScaledRows",
    "built_with_cuda",
    "cpu_isa",
    "default_workers",
    "fake_quant",
    "gate_gelu_quant",
    "glu_backward_mx_quant",
    "glu_mx_quant",
    "glu_quant",
    "mx_quant",
    "quant",
    "swiglu_mx_quant_with_dual_axis",
]
__version__: str = _native.version

if TYPE_CHECKING:
    from gatequant import nn as nn
else:

    def __getattr__(name):
        """`gatequant.nn` needs torch, so it is imported at its first use."""
        if name != "nn":
            raise AttributeError(f"module 'gatequant' has no attribute {name!r}")
        return importlib.import_module("gatequant.nn")
