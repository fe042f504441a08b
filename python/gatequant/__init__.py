"""Fused gated-activation and quantization kernels, for torch tensors and NumPy arrays."""

from gatequant import _hosts, _native
from gatequant._operators import (
    gate_gelu_quant,
    glu_backward_mx_quant,
    glu_mx_quant,
    glu_quant,
    mx_quant,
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
    "gate_gelu_quant",
    "glu_backward_mx_quant",
    "glu_mx_quant",
    "glu_quant",
    "mx_quant",
    "quant",
    "swiglu_mx_quant_with_dual_axis",
]
__version__: str = _native.version


def cpu_isa() -> str:
    """The instruction set in use: "avx512", "avx2", "neon" or "reference". GATEQUANT_ISA caps it."""
    return _native.cpu_isa()


def built_with_cuda() -> bool:
    """Whether this build can take CUDA tensors."""
    return _native.built_with_cuda()


def default_workers() -> int:
    """The most threads that a call on NumPy arrays uses. Torch tensors follow torch.set_num_threads."""
    return _native.default_workers()
