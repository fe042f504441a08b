"""TransformerEngine's NVFP4 reference, which is plain torch, without the rest of the package, which needs a GPU."""

import enum
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

FOLDER = "transformer_engine/pytorch/custom_recipes"


class DType(enum.Enum):
    kFloat8E4M3 = enum.auto()
    kFloat8UE5M3 = enum.auto()

    @staticmethod
    def cast(value):
        return value


class Quantizer:
    def __init__(self, rowwise, columnwise):
        self.rowwise_usage, self.columnwise_usage = rowwise, columnwise


def load(name):
    path = Path(sys.prefix, "references", FOLDER, f"{name}.py")  # where the Makefile puts it
    return SimpleNamespace(**runpy.run_path(str(path)))


def quantize(v, **options):
    """Row data and scales, the same of the transpose, and each side's amax."""
    utils = load("reference_utils")
    stubs = {
        "transformer_engine.pytorch.custom_recipes": SimpleNamespace(gemm=mock.MagicMock(), reference_utils=utils),
        "transformer_engine.pytorch.constants": SimpleNamespace(DType=DType),
        "transformer_engine.pytorch.quantized_tensor": SimpleNamespace(
            QuantizedTensorStorage=object, Quantizer=Quantizer
        ),
    }
    with mock.patch.dict(sys.modules, stubs):
        reference = load("reference_nvfp4")
    return reference.NVFP4QuantizerRef(utils.Fp4Formats.E2M1, **options)._quantize(v)
