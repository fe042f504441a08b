"""Turns weights into the tensors that stand for them in a new folder, a band of rows at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

import gatequant as gq
from gatequant.cli.checkpoints.formats import FP8_BLOCK, NVFP4, PLAIN_RULE, Format
from gatequant.cli.checkpoints.selection import module_of
from gatequant.cli.checkpoints.weights import QuantizedWeight, Weight
from gatequant.cli.console import CommandError
from gatequant.cli.files import DTYPES, Array
from gatequant.cli.quality import median_snr_db, row_squares

BAND_VALUES = 1 << 21
SCAN_BYTES = 1 << 19  # a scan reads twice, so its second reading should find the first one's in cache
SAMPLED_ROWS = 32
BFLOAT16_MAX = 2.0**128 - 2.0**120

Entries: TypeAlias = dict[str, tuple[str, Sequence[int], int]]
"""Tensors by name, each with its dtype, shape and bytes."""


class Piece(NamedTuple):
    """The next bytes of a tensor."""

    name: str
    array: Array


def bands(weight: Weight) -> Iterator[slice]:
    """Runs of rows that split no tile."""
    step = FP8_BLOCK.block * max(1, BAND_VALUES // (FP8_BLOCK.block * max(1, math.prod(weight.shape[-1:]))))
    return (slice(start, start + step) for start in range(0, len(weight.data), step))


def largest_magnitude(array: Array) -> float:
    """NaN if there is one. Floats are ordered as their bits are, and NumPy is far quicker with integers."""
    unsigned, signed = (array.ravel().view(f"{kind}{array.itemsize}") for kind in "ui")
    step, tops = SCAN_BYTES // array.itemsize, []
    for start in range(0, array.size, step):
        tops += [unsigned[start : start + step].max(), signed[start : start + step].max().view(unsigned.dtype)]
    with np.errstate(invalid="ignore"):
        return float(np.abs(np.array(tops, unsigned.dtype).view(array.dtype).astype(np.float32)).max(initial=0))


def require_finite(weight: Weight, array: Array) -> float:
    largest = largest_magnitude(array)
    if not math.isfinite(largest):
        raise CommandError(f"{weight.file.path}: {weight.name} holds a NaN or an infinity")
    return largest


@dataclass
class Job:
    """Weights that are written together. This class copies them."""

    weights: list[Weight]
    snr_db: dict[str, float] = field(default_factory=dict, init=False)
    """Of each weight that `pieces` has quantized: the median over a sample of its rows."""

    def entries(self, weight: Weight) -> Entries:
        return {weight.name: (weight.code, weight.shape, weight.data.nbytes)}

    def pieces(self) -> Iterator[Piece]:
        for weight in self.weights:
            for rows in bands(weight):
                # An infinity may be meant here, as in a mask.
                if weight.is_float and math.isnan(largest_magnitude(weight.stored(rows))):
                    raise CommandError(f"{weight.file.path}: {weight.name} holds a NaN")
                yield Piece(weight.name, weight.data[rows])


class ToBfloat16(Job):
    def entries(self, weight: Weight) -> Entries:
        shape = weight.shape
        if weight.is_transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        return {weight.name: ("BF16", shape, 2 * math.prod(shape))}

    def pieces(self) -> Iterator[Piece]:
        for weight in self.weights:
            if weight.is_transposed:
                yield from self.transposed(weight)
                continue
            for rows in bands(weight):
                values = weight.values(rows, "bfloat16")
                if require_finite(weight, values) > BFLOAT16_MAX:
                    values = values.clip(-BFLOAT16_MAX, BFLOAT16_MAX)
                yield Piece(weight.name, values.astype(ml_dtypes.bfloat16, copy=False))

    def transposed(self, weight: Weight) -> Iterator[Piece]:
        experts, height, width = weight.shape
        dense = np.empty((width, height), np.uint16)
        for expert in range(experts):
            for start in range(0, height, 128):  # in strips that stay in cache
                stop = min(start + 128, height)
                values = weight.values(slice(expert * height + start, expert * height + stop), "bfloat16")
                require_finite(weight, values)
                dense[:, start:stop] = values.view(np.uint16).T
            yield Piece(weight.name, dense)


@dataclass
class ToBlocks(Job):
    fmt: Format
    scale_rule: str | None
    """None leaves the choice to us."""

    def entries(self, weight: Weight) -> Entries:
        fmt, module, (rows, cols) = self.fmt, module_of(weight), weight.shape
        width, grid = cols * fmt.bits // 8, fmt.scale_shape(rows, cols)
        scale_bytes = math.prod(grid) * np.dtype(DTYPES[fmt.scale_code]).itemsize
        entries: Entries = {
            f"{module}.{fmt.data_name}": (fmt.data_code, (rows, width), rows * width),
            f"{module}.weight_scale": (fmt.scale_code, grid, scale_bytes),
        }
        if fmt is NVFP4:
            entries[f"{module}.weight_global_scale"] = ("F32", (1,), 4)
        return entries

    def already_quantized(self) -> list[QuantizedWeight]:
        """All the weights if their codes can stay as they are, which loses nothing; else none."""
        ready = [
            weight
            for weight in self.weights
            if isinstance(weight, QuantizedWeight)
            and (weight.fmt, weight.rows_per_scale) == (self.fmt, self.fmt.block_rows)
        ]
        scales = {weight.encode_scale for weight in ready}
        usable = len(scales) == 1 and all(scale is None or 0 < scale < math.inf for scale in scales)
        return ready if usable and len(ready) == len(self.weights) and self.scale_rule is None else []

    def pieces(self) -> Iterator[Piece]:
        ready = self.already_quantized()
        return self.repacked(ready) if ready else self.quantized()

    def repacked(self, weights: list[QuantizedWeight]) -> Iterator[Piece]:
        for weight in weights:
            data, scales, *global_scale = self.entries(weight)
            for rows in bands(weight):
                blocks = weight.blocks(rows)
                require_finite(weight, blocks.dequantize("bfloat16"))
                yield Piece(data, blocks.data)
                yield Piece(scales, blocks.scales[:: self.fmt.block_rows])
            yield from (Piece(name, np.array([weight.encode_scale])) for name in global_scale)

    def quantized(self) -> Iterator[Piece]:
        fmt, rule = self.fmt, self.scale_rule or self.fmt.scale_rules[0]
        options: dict[str, Any] = {"fmt": fmt.name, "axes": "row", "scale_rule": None if rule == PLAIN_RULE else rule}
        if fmt is FP8_BLOCK:
            options["square"] = True
        if fmt is NVFP4:
            largest = max(require_finite(w, w.values(rows)) for w in self.weights for rows in bands(w))
            options["amax"] = np.array([largest], np.float32)
        for weight in self.weights:
            data, scales, *global_scale = self.entries(weight)
            stride, signal, noise = max(1, len(weight.data) // SAMPLED_ROWS), [], []
            for rows in bands(weight):
                values = weight.values(rows)
                blocks = gq.mx_quant(values, **options).row
                assert blocks is not None
                require_finite(weight, blocks.scales)  # a block with a NaN or an infinity has a NaN scale
                yield Piece(data, blocks.data)
                yield Piece(scales, blocks.scales)
                sample = np.arange(-rows.start % stride, len(values), stride)
                exact = values[sample].astype(np.float32)
                signal.append(row_squares(exact))
                noise.append(row_squares(self.decoded(blocks, sample) - exact))
            yield from (Piece(name, encode_scale(options["amax"], rule)) for name in global_scale)
            self.snr_db[weight.name] = median_snr_db(np.concatenate(signal), np.concatenate(noise))

    def decoded(self, blocks: gq.MxTensor[Array], rows: Array) -> Array:
        extra: Any = {"global_scale": blocks.global_scale} if self.fmt is NVFP4 else {}
        data, scales = blocks.data[rows], blocks.scales[rows // self.fmt.block_rows]
        return gq.MxTensor(data, scales, (len(rows), blocks.shape[1]), blocks.fmt, **extra).dequantize()


def encode_scale(amax: Array, rule: str) -> Array:
    """NVFP4's S, as docs/operators.md defines it. A result has only 1 / S, whose inverse can be a bit off."""
    with np.errstate(all="ignore"):
        scale = np.minimum(np.float32(1536 if rule == "search" else 2688) / amax, np.finfo(np.float32).max)
    return np.where(amax == 0, np.float32(1), scale)
