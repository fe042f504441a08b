"""What MX codes and scales stand for. The library decodes them all, so no format or layout is known here."""

from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np

import gatequant as gq
from gatequant.cli.files import Array


def elements(side: gq.MxTensor[Array], dtype: str = "float32") -> Array:
    """Each element's value before it is scaled."""
    return replace(side, scales=np.ones(side.scales.shape, ml_dtypes.float8_e8m0fnu)).dequantize(dtype)


def scales(side: gq.MxTensor[Array], dtype: str = "float32") -> Array:
    """Each element's scale."""
    data = np.full(side.data.shape, byte_of_ones(side.fmt), np.uint8).view(side.data.dtype)
    return replace(side, data=data).dequantize(dtype)


@cache
def byte_values(fmt: str) -> Array:
    """[256, 1] for FP8 and [256, 2] for FP4: the elements that each byte holds."""
    side = gq.mx_quant(np.zeros((1, 512), np.float32), fmt=fmt, axes="row").row
    assert side is not None
    side.data.view(np.uint8)[0, :256] = np.arange(256)
    per_byte = 512 // side.data.size
    return elements(side)[0, : 256 * per_byte].reshape(256, per_byte)


def byte_of_ones(fmt: str) -> int:
    return int((byte_values(fmt) == 1).all(axis=1).argmax())


def code_of(value: float, fmt: str) -> int:
    values = byte_values(fmt)[:, 0]
    return int(((values == value) & (np.signbit(values) == np.signbit(value))).argmax())


@cache
def ladder(fmt: str) -> Array:
    """The format's finite values, in order. Neighbours are one rounding step apart."""
    values = byte_values(fmt)
    return np.unique(values[np.isfinite(values)])
