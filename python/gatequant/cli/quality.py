"""Measures what each MX format, scale rule and axis does to a matrix."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import gatequant as gq
from gatequant.cli import codes
from gatequant.cli.console import progress
from gatequant.cli.files import Array
from gatequant.cli.operators import FORMATS

SCALE_RULES = ("rceil", "floor", "ceil", "even")
AXES = ("row", "col")
BLOCK = 32
BAND_ELEMENTS = 1 << 17  # what is measured at a time, so that it stays in cache

# The yardstick for a fused call's error: these share nothing with the kernels, and round nothing to 16 bits.
EXACT_ACTIVATIONS = {
    "silu": lambda gate: gate / (1 + np.exp(-gate)),
    "gelu_tanh": lambda gate: gate / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))),
    "gelu": lambda gate: gate / 2 * np.vectorize(math.erfc, otypes=[float])(-gate / math.sqrt(2)),
    "relu2": lambda gate: np.maximum(gate, 0) ** 2,
}


class Setting(NamedTuple):
    fmt: str
    scale_rule: str
    axis: str


@dataclass
class Quality:
    """Sums over the elements that come back finite. `lost` counts the others."""

    elements: int = 0
    lost: int = 0
    saturated: int = 0
    underflowed: int = 0
    signal: float = 0.0
    noise: float = 0.0

    def add(self, exact: Array, magnitudes: Array, side: gq.MxTensor[Array]) -> None:
        """`magnitudes` are those that the quantizer saw, which a fused call has rounded to its input's dtype."""
        decoded, scales = side.dequantize(), codes.scales(side)
        kept = np.isfinite(decoded) & np.isfinite(exact)
        if not kept.all():
            exact, magnitudes, decoded, scales = exact[kept], magnitudes[kept], decoded[kept], scales[kept]
        self.elements += exact.size
        self.lost += kept.size - exact.size
        self.saturated += int(np.count_nonzero(magnitudes > scales * codes.ladder(side.fmt)[-1]))
        self.underflowed += int(np.count_nonzero((decoded == 0) & (exact != 0)))
        self.signal += sum_of_squares(exact)
        self.noise += sum_of_squares(decoded - exact)

    def snr_db(self) -> float:
        """NaN where there is no signal, and infinite where there is no error."""
        if not self.signal:
            return math.nan
        return 10 * math.log10(self.signal / self.noise) if self.noise else math.inf

    def percent(self, count: int) -> float:
        return 100 * count / self.elements if self.elements else math.nan


class Measurement(NamedTuple):
    results: dict[Setting, Quality]
    refused: dict[str, str]
    """The formats that cannot hold the matrix, and why."""


def sum_of_squares(values: Array) -> float:
    wide = values.astype(np.float64).ravel()
    return float(np.einsum("i,i", wide, wide))


def bands(matrix: Array, ends: list[int]) -> Iterator[Array]:
    """Runs of rows that split no block: column blocks restart at each group."""
    step = BLOCK * max(1, BAND_ELEMENTS // (BLOCK * matrix.shape[1]))
    for start, end in itertools.pairwise([0, *ends]):
        for row in range(start, end, step):
            yield matrix[row : min(row + step, end)]


def exact_values(band: Array, activation: str | None, gate: str) -> Array:
    if activation is None:
        return band.astype(np.float32)
    left, right = np.split(band.astype(np.float64), 2, axis=1)
    activate: Any = EXACT_ACTIVATIONS[activation]
    product: Array = activate(left) * right if gate == "left" else activate(right) * left
    return product.astype(np.float32)


def quantize(matrix: Array, activation: Any, gate: Any, **mx: Any) -> gq.MxPair[Array]:
    return gq.glu_mx_quant(matrix, activation=activation, gate=gate, **mx) if activation else gq.mx_quant(matrix, **mx)


def measure(name: str, tensor: Array, ends: Array | None, activation: str | None, gate: str) -> Measurement:
    """With an `activation`, `tensor` holds gate and up halves."""
    matrix = tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    if ends is not None and ends.flat[-1:].sum() != len(matrix):
        raise ValueError(f"the groups end at row {ends.flat[-1:].sum()} of {len(matrix)}: give end rows, not counts")
    quantize(tensor, activation, gate, axes="row", group_ends=ends)  # lets the library refuse what it must
    refused = {}
    for fmt in FORMATS:
        try:
            quantize(matrix[:1], activation, gate, fmt=fmt)
        except ValueError as error:  # FP4 at an odd width
            refused[fmt] = str(error)
    modes = [(fmt, rule) for fmt in FORMATS if fmt not in refused for rule in SCALE_RULES]
    results = {Setting(*mode, axis): Quality() for mode in modes for axis in AXES}
    with progress(name, matrix.nbytes) as bar, np.errstate(all="ignore"):
        for band in bands(matrix, [len(matrix)] if ends is None else ends.tolist()) if matrix.size else ():
            exact = exact_values(band, activation, gate)
            magnitudes = np.abs(exact).astype(band.dtype).astype(np.float32)
            for fmt, rule in modes:
                for side in quantize(band, activation, gate, fmt=fmt, scale_rule=rule):
                    assert side is not None
                    results[Setting(fmt, rule, side.axis)].add(exact, magnitudes, side)
            bar.update(band.nbytes)
    return Measurement(results, refused)
