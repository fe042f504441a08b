"""Measures what each format, scale rule and axis does to a matrix."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import gatequant as gq
from gatequant.cli.checkpoints.formats import PLAIN_RULE
from gatequant.cli.exact import ACTIVATIONS
from gatequant.cli.files import Array

MX_RULES = ("rceil", "floor", "ceil", "even", "search")
SCALE_RULES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "e1m2"), MX_RULES),
    "nvfp4": (PLAIN_RULE, "search"),
    "fp8_block": (PLAIN_RULE, "rceil"),
}
AXES = ("row", "col")
LONGEST_BLOCK = 128
# A tile is measured at a time, in buffers that are used again: it stays in cache, and touches no new page.
TILE_ELEMENTS = 1 << 17


class Setting(NamedTuple):
    fmt: str
    scale_rule: str
    axis: str


class Quality(NamedTuple):
    """Of the elements that come back finite; `lost` counts the others. A figure that does not exist is NaN."""

    median_row_snr_db: float
    whole_snr_db: float
    saturated_percent: float
    underflow_percent: float
    lost: int


class Matrix(NamedTuple):
    shape: tuple[int, int]
    read: Callable[[slice], Array]
    """Gives some of its rows."""
    group_ends: list[int]


def row_squares(values: Array) -> Array:
    """The sum of each float32 row's squares."""
    with np.errstate(all="ignore"):
        sums: Array = np.vecdot(values, values).astype(np.float64)
    if (risky := ~((sums > 1e-25) & (sums < 1e35))).any():  # float32 may have overflowed, or underflowed
        sums[risky] = np.square(values[risky], dtype=np.float64).sum(axis=1)
    return sums


def median_snr_db(signal: Array, noise: Array) -> float:
    """Over the rows that have a signal: NaN if none has, and infinite if most have no error."""
    with np.errstate(divide="ignore"):
        ratios = np.sort(signal[signal > 0] / noise[signal > 0])
    return 10 * math.log10(ratios[(len(ratios) - 1) // 2]) if len(ratios) else math.nan


def snr_text(snr: float) -> str:
    return "-" if math.isnan(snr) else "exact" if snr == math.inf else f"{snr:.2f}"


@lru_cache(maxsize=64)
def largest_codes(fmt: str, shape: tuple[int, int]) -> Array:
    """Data in which every element is the format's largest. Just under a power of two, `floor` saturates."""
    rule: Any = "floor" if SCALE_RULES[fmt] is MX_RULES else None
    side = gq.mx_quant(np.full(shape, 1.999, np.float32), fmt=fmt, axes="row", scale_rule=rule).row
    assert side is not None
    return side.data


class Tile:
    """The values that a part of the matrix should have, and room to work in."""

    def __init__(self) -> None:
        self.floats, self.flags = np.empty((4, TILE_ELEMENTS), np.float32), np.empty(TILE_ELEMENTS, bool)

    def load(self, exact: Array, seen_as: Any) -> None:
        """`seen_as` is the dtype in which the quantizer sees them, which a fused call has rounded to."""
        self.exact, self.magnitudes, self.decoded, self.ceiling = self.floats[:, : exact.size].reshape(4, *exact.shape)
        self.mask = self.flags[: exact.size].reshape(exact.shape)
        self.exact[...] = exact
        self.magnitudes[...] = exact.astype(seen_as, copy=False)
        np.abs(self.magnitudes, out=self.magnitudes)
        self.magnitudes *= np.float32(1 - 2**-22)  # a float32 scale may put a block's largest value just out of reach
        self.signal, self.zeros = row_squares(self.exact), self.count(np.equal, self.exact, 0)

    def count(self, relation: np.ufunc, left: Array, right: Any) -> int:
        return int(np.count_nonzero(relation(left, right, out=self.mask)))


class Tally:
    """One setting's sums."""

    def __init__(self, rows: int) -> None:
        self.signal, self.noise = np.zeros(rows), np.zeros(rows)
        self.elements = self.lost = self.saturated = self.underflowed = 0

    def add(self, rows: slice, tile: Tile, side: gq.MxTensor[Array]) -> None:
        decoded = side.dequantize(out=tile.decoded)
        ceiling = replace(side, data=largest_codes(side.fmt, side.shape)).dequantize(out=tile.ceiling)
        saturated, signal = tile.count(np.greater, tile.magnitudes, ceiling), tile.signal
        underflowed = tile.count(np.equal, decoded, 0) - tile.zeros
        error = np.subtract(decoded, tile.exact, out=ceiling)
        noise, lost = row_squares(error), 0
        if not np.isfinite(noise).all():
            kept = np.isfinite(error)
            signal, noise = (row_squares(np.where(kept, values, np.float32(0))) for values in (tile.exact, error))
            underflowed = int(np.count_nonzero(kept & (decoded == 0) & (tile.exact != 0)))
            lost = kept.size - int(np.count_nonzero(kept))
        self.signal[rows] += signal
        self.noise[rows] += noise
        self.elements, self.lost = self.elements + error.size - lost, self.lost + lost
        self.saturated, self.underflowed = self.saturated + saturated, self.underflowed + underflowed

    def quality(self) -> Quality:
        whole = median_snr_db(self.signal.sum(keepdims=True), self.noise.sum(keepdims=True))
        percent = 100 / self.elements if self.elements else math.nan
        shares = percent * self.saturated, percent * self.underflowed
        return Quality(median_snr_db(self.signal, self.noise), whole, *shares, self.lost)


class Measurement(NamedTuple):
    results: dict[Setting, Quality]
    refused: dict[str, str]
    """The formats that cannot hold the matrix, and why."""


@dataclass
class Meter:
    formats: Sequence[str]
    axes: Any
    activation: Any
    """If there is one, a matrix holds gate and up halves."""
    gate: Any
    for_weights: bool
    """Whether fp8_block takes square tiles, as in a checkpoint."""

    def quantize(self, values: Array, fmt: str, rule: str = PLAIN_RULE, **mx: Any) -> list[gq.MxTensor[Array]]:
        mx |= {"fmt": fmt, "axes": self.axes, "scale_rule": None if rule == PLAIN_RULE else rule}
        if self.for_weights and fmt == "fp8_block":
            mx["square"] = True
        if self.activation:
            pair = gq.glu_mx_quant(values, activation=self.activation, gate=self.gate, **mx)
        else:
            pair = gq.mx_quant(values, **mx)
        return [side for side in pair if side is not None]

    def exact(self, values: Array) -> Array:
        if self.activation is None:
            return values
        left, right = np.split(values.astype(np.float64), 2, axis=1)
        gate, up = (left, right) if self.gate == "left" else (right, left)
        product: Array = ACTIVATIONS[self.activation](gate) * up
        return product

    def tiles(self, matrix: Matrix) -> Iterator[tuple[slice, Array]]:
        """Parts that split no block, with their rows. Column blocks restart at each group."""
        halves = 2 if self.activation else 1
        cols = matrix.shape[1] // halves
        width = min(cols, TILE_ELEMENTS // LONGEST_BLOCK)
        height = TILE_ELEMENTS // max(width, 1) // LONGEST_BLOCK * LONGEST_BLOCK
        for first, end in itertools.pairwise([0, *matrix.group_ends] if cols else []):
            for rows in (slice(row, min(row + height, end)) for row in range(first, end, height)):
                band = matrix.read(rows).reshape(-1, halves, cols)
                for col in range(0, cols, width):
                    yield rows, band[:, :, col : col + width].reshape(len(band), -1)

    def measure(self, matrix: Matrix, advance: Callable[[int], object]) -> Measurement:
        """Tells `advance` how many more values are done."""
        first_row, refused = matrix.read(slice(1)), {}
        self.quantize(first_row, "e4m3")  # lets the library refuse what no format takes
        for fmt in self.formats:
            try:
                self.quantize(first_row, fmt)
            except ValueError as error:  # packed formats at an odd width
                refused[fmt] = str(error)
        modes = [(fmt, rule) for fmt in self.formats if fmt not in refused for rule in SCALE_RULES[fmt]]
        axes = AXES if self.axes == "both" else [self.axes]
        tallies = {Setting(*mode, axis): Tally(matrix.shape[0]) for mode in modes for axis in axes}
        extra: dict[str, Any] = {}
        if any(fmt == "nvfp4" for fmt, _ in modes):  # its global scale depends on every tile
            largest: Any = [self.quantize(values, "nvfp4")[0].amax for _, values in self.tiles(matrix)]
            extra["nvfp4"] = {"amax": np.array([np.max(largest, initial=0)], np.float32)}
        tile = Tile()
        with np.errstate(all="ignore"):
            for rows, values in self.tiles(matrix):
                tile.load(self.exact(values), values.dtype)
                for fmt, rule in modes:
                    for side in self.quantize(values, fmt, rule, **extra.get(fmt, {})):
                        tallies[Setting(fmt, rule, side.axis)].add(rows, tile, side)
                advance(values.size)
        return Measurement({setting: tally.quality() for setting, tally in tallies.items()}, refused)
