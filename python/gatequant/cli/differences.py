"""Finds and shows the differences between two results of an operator."""

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import gatequant as gq
from gatequant.cli import causes, codes, exact
from gatequant.cli.causes import differing_bytes
from gatequant.cli.console import counted, print_table, progress
from gatequant.cli.files import Array
from gatequant.cli.operators import Options

BLOCK = 32
NOT_A_NUMBER = 1000  # a rung far from all of a format's values

EQUAL, WITHIN_BOUND, WRONG = range(3)


class Finding(NamedTuple):
    grade: int
    causes: Sequence[str] = ()


def first_true(mask: Array) -> tuple[int, int]:
    row, col = np.unravel_index(mask.argmax(), mask.shape)
    return int(row), int(col)


def steps_text(steps: int) -> str:
    return "one rounding step" if steps == 1 else f"more than one rounding step (up to {steps})"


def number(value: object) -> str:
    return f"{np.float64(value):.9g}"  # type: ignore[arg-type]


def explain_int8(ours: Array, theirs: Array, x: Array, scale: Array, options: Options) -> Finding:
    if not differing_bytes(ours, theirs):
        print(f"y: equal ({counted(ours.size, 'element')})")
        return Finding(EQUAL)
    gate, up = np.split(x.reshape(len(ours), -1), 2, axis=1)
    differs = ours != theirs
    limit = options["clamp_value"] if options["constrain"] else math.inf
    scales = np.broadcast_to(scale, ours.shape)[differs]
    allowed = exact.geglu_range(gate[differs], up[differs], scales, options["approximate"], limit)
    wrong = differs.copy()
    wrong[differs] = ~exact.between(theirs[differs], *allowed)
    print(f"y: {differs.sum():,} of {counted(ours.size, 'element')} differ")
    print(f"  {differs.sum() - wrong.sum():,} within the activation's error bound, {wrong.sum():,} beyond it")

    row, col = first_true(wrong if wrong.any() else differs)
    steps = steps_text(abs(int(ours[row, col]) - int(theirs[row, col])))
    print(f"  first{' beyond it' if wrong.any() else ''}: row {row}, column {col}: {steps}")
    inputs = map(number, (gate[row, col], up[row, col], scale[col]))
    print_table([("gate", "up", "scale", "ours", "theirs"), (*inputs, ours[row, col], theirs[row, col])])
    if not wrong.any():
        return Finding(WITHIN_BOUND)
    found = [*causes.of_data(ours, theirs, is_fp4=False), *causes.of_errors(ours[wrong], theirs[wrong])]
    return Finding(WRONG, [f"y has {cause}" for cause in found])


class SideDifferences:
    """Two versions of one side of an MX result. Its masks have an entry for each element."""

    def __init__(self, ours: gq.MxTensor[Array], theirs: gq.MxTensor[Array], options: Options) -> None:
        self.ours, self.theirs, self.options = ours, theirs, options
        # bfloat16 holds every element and scale exactly.
        self.elements = [codes.elements(side, "bfloat16") for side in (ours, theirs)]
        self.scales = [codes.scales(side, "bfloat16") for side in (ours, theirs)]
        our_bits, their_bits = (values.view(np.uint16) for values in self.elements)
        rungs = self.rung_of_bits()
        self.steps = np.abs(rungs[our_bits] - rungs[their_bits])
        self.other_scale = self.scales[0].view(np.uint16) != self.scales[1].view(np.uint16)
        self.differs = self.other_scale | (our_bits != their_bits)

    def rung_of_bits(self) -> Array:
        """For each bfloat16, its place among the format's values. Both zeros share one, and so do all NaNs."""
        values = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
        rungs: Array = np.searchsorted(codes.ladder(self.ours.fmt), values)
        rungs[np.isinf(values)] = 2 * NOT_A_NUMBER  # the operator saturates, so infinity is no rounding
        rungs[np.isnan(values)] = -NOT_A_NUMBER
        return rungs.astype(np.int16)

    def quantize(self, values: Array) -> gq.MxTensor[Array]:
        """This side of other values, with the operator's options."""
        side, rule = self.ours, "rceil" if self.options["scale_alg"] else "floor"
        mx: Any = dict(fmt=side.fmt, scale_rule=rule, rounding=self.options["round_mode"], group_ends=side.group_ends)
        return next(part for part in gq.mx_quant(values, axes=side.axis, layout=side.layout, **mx) if part is not None)

    @np.errstate(all="ignore")
    def beyond_bound(self, least: Array, greatest: Array) -> Array:
        """The elements that no activation between the two given could have led to."""
        wrong: Array = self.other_scale | (self.steps > 0)
        scale = self.scales[1][wrong].astype(np.float64)
        scale_range = (codes.scales(self.quantize(end), "bfloat16")[wrong] for end in (least, greatest))
        ladder, mode = codes.ladder(self.ours.fmt), self.options["round_mode"]
        element_range = (exact.round_to(ladder, end[wrong] / scale, mode) for end in (least, greatest))
        explained = exact.between(scale, *scale_range) & exact.between(self.elements[1][wrong], *element_range)
        wrong[wrong.copy()] = ~explained
        return wrong

    def blocks_with(self, mask: Array) -> Array:
        """Which scales cover a true element. Only a block of zeros is quantized with scale byte 0."""
        blocks: Array = self.quantize(mask.astype(np.float16)).scales.view(np.uint8) != 0
        return blocks

    def find_causes(self, wrong: Array, used: Array, unfused: Array) -> list[str]:
        ours, theirs = self.ours, self.theirs
        wrong_bytes = differing_bytes(ours.data, theirs.data)
        if causes.cures(differing_bytes(self.quantize(unfused).data, theirs.data), wrong_bytes):
            return ["the activation rounded before it is multiplied by up (as unfused PyTorch code does)"]
        # A scale that was really used changes its block's data; one that was only stored amiss does not.
        data_is_right = causes.cures((self.steps[self.other_scale] > 0).sum(), self.other_scale.sum())
        same_scale = wrong & ~self.other_scale
        return [
            *causes.of_data(ours.data, theirs.data, is_fp4=ours.data.shape != ours.shape),
            *causes.of_scales(ours.scales, theirs.scales, used, data_is_right),
            *causes.of_errors(self.elements[0][same_scale], self.elements[1][same_scale]),
        ]

    def block_at(self, row: int, col: int) -> tuple[str, list[tuple[int, int]]]:
        """The name of the block that holds an element, and all its elements' places."""
        rows, cols = self.ours.shape
        if self.ours.axis == "row":
            span = range(col - col % BLOCK, cols)[:BLOCK]
            return f"row {row}, columns {span[0]} to {span[-1]}", [(row, c) for c in span]
        ends = [rows] if self.ours.group_ends is None else self.ours.group_ends.tolist()
        group = bisect.bisect_right(ends, row)
        span = range(row - (row - [0, *ends][group]) % BLOCK, ends[group])[:BLOCK]
        in_group = "" if self.ours.group_ends is None else f" (group {group})"
        return f"column {col}, rows {span[0]} to {span[-1]}{in_group}", [(r, col) for r in span]

    def show_block(self, title: str, first: tuple[int, int], gate: Array, up: Array) -> None:
        name, places = self.block_at(*first)
        steps = max(int(self.steps[place]) for place in places)
        if self.other_scale[first]:
            verdict = "the scales differ"
        elif steps > NOT_A_NUMBER // 2:
            verdict = "a NaN or an infinity on one side only"
        else:
            verdict = steps_text(steps) if steps else "equal values, but for the sign of a zero or of a NaN"
        print(f"  {title}: {name}: {verdict}")
        print(f"  scale: ours {scale_text(self.scales[0][first])}, theirs {scale_text(self.scales[1][first])}")
        table: list[tuple[object, ...]] = [("row", "column", "gate", "up", "ours", "theirs", "")]
        for place in places:
            ours, theirs = (element_text(values[place], self.ours.fmt) for values in self.elements)
            table.append((*place, number(gate[place]), number(up[place]), ours, theirs, "<" if ours != theirs else ""))
        print_table(table)


def scale_text(scale: float) -> str:
    byte = np.array(scale, np.float32).astype(ml_dtypes.float8_e8m0fnu).view(np.uint8)
    return f"{'NaN' if np.isnan(scale) else f'2^{np.log2(float(scale)):.0f}'} (byte {byte})"


def element_text(value: float, fmt: str) -> str:
    return "nan" if np.isnan(value) else f"{number(value)} ({codes.code_of(float(value), fmt):#04x})"


def explain_side(
    ours: gq.MxTensor[Array], dump: Mapping[str, Array], gate: Array, up: Array, options: Options
) -> Finding:
    """`dump` is the other implementation's data and scales, in that order, by name."""
    data, scales = dump.values()
    title = " and ".join(dump)
    if not differing_bytes(ours.data, data) and not differing_bytes(ours.scales, scales):
        print(f"{title}: equal ({counted(ours.shape[0] * ours.shape[1], 'element')})")
        return Finding(EQUAL)

    with progress(f"comparing {title}", 3, "step") as bar:
        found = SideDifferences(ours, replace(ours, data=data, scales=scales), options)
        bar.update()
        least, greatest, unfused = exact.swiglu_variants(gate, up)
        bar.update()
        wrong = found.beyond_bound(least, greatest)
        used, differing, beyond = map(found.blocks_with, (np.ones(ours.shape, bool), found.differs, wrong))
        named = found.find_causes(wrong, used, unfused) if wrong.any() else []
    print(f"{title}: {differing.sum():,} of {counted(used.sum(), 'block')} differ")
    if differing.any():
        print(f"  {differing.sum() - beyond.sum():,} within the activation's error bound, {beyond.sum():,} beyond it")
        heading, shown = ("first beyond it", wrong) if wrong.any() else ("first", found.differs)
        found.show_block(heading, first_true(shown), gate, up)

    stale = np.argwhere((scales.view(np.uint8) != ours.scales.view(np.uint8)) & ~used)
    if len(stale):
        print(f"  scale padding should be 0, but is not in {counted(len(stale), 'byte')}, first at {stale[0].tolist()}")
        named = named or ["scale padding that is not 0"]
    elif not differing.any():
        print("  only the encodings of NaN elements differ")
    return Finding(WRONG if wrong.any() or len(stale) else WITHIN_BOUND, [f"{title} have {cause}" for cause in named])
