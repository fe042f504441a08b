"""Finds and explains the differences between two results of an operator."""

import bisect
from collections.abc import Mapping
from dataclasses import replace

import ml_dtypes
import numpy as np

import gatequant as gq
from gatequant.cli import codes
from gatequant.cli.console import counted, print_table, progress
from gatequant.cli.files import Array

BLOCK = 32
NOT_A_NUMBER = 1000  # a rung far from all of a format's values

EQUAL, ONE_STEP, WORSE = range(3)


def differing_bytes(ours: Array, theirs: Array) -> int:
    return int(np.count_nonzero(ours.view(np.uint8) != theirs.view(np.uint8)))


def first_true(mask: Array) -> tuple[int, int]:
    row, col = np.unravel_index(mask.argmax(), mask.shape)
    return int(row), int(col)


def steps_text(steps: int) -> str:
    return "one rounding step" if steps == 1 else f"more than one rounding step (up to {steps})"


def number(value: object) -> str:
    return f"{np.float64(value):.9g}"  # type: ignore[arg-type]


def explain_int8(ours: Array, theirs: Array, x: Array, scale: Array) -> int:
    if not differing_bytes(ours, theirs):
        print(f"y: equal ({counted(ours.size, 'element')})")
        return EQUAL
    cols = ours.shape[-1]
    ours, theirs, x = ours.reshape(-1, cols), theirs.reshape(-1, cols), x.reshape(-1, 2 * cols)
    steps = np.abs(ours.astype(np.int16) - theirs)
    near, far = int(np.count_nonzero(steps == 1)), int(np.count_nonzero(steps > 1))
    print(f"y: {near + far:,} of {counted(ours.size, 'element')} differ")
    print(f"  {near:,} by one rounding step, {far:,} by more")

    first = first_true(steps > 0)
    places = {"first": first}
    if far and steps[first] == 1:
        places["first by more than a step"] = first_true(steps > 1)
    for title, (row, col) in places.items():
        print(f"  {title}: row {row}, column {col}: {steps_text(int(steps[row, col]))}")
        inputs = map(number, (x[row, col], x[row, cols + col], scale[col]))
        print_table([("gate", "up", "scale", "ours", "theirs"), (*inputs, ours[row, col], theirs[row, col])])
    return WORSE if far else ONE_STEP


class SideDifferences:
    """Two versions of one side of an MX result. Its masks have an entry for each element."""

    def __init__(self, ours: gq.MxTensor[Array], theirs: gq.MxTensor[Array]) -> None:
        self.ours, self.theirs = ours, theirs
        # bfloat16 holds every element and scale exactly.
        self.elements = [codes.elements(side, "bfloat16") for side in (ours, theirs)]
        self.scales = [codes.scales(side, "bfloat16") for side in (ours, theirs)]
        our_bits, their_bits = (values.view(np.uint16) for values in self.elements)
        rungs = self.rung_of_bits()
        self.steps = np.abs(rungs[our_bits] - rungs[their_bits])
        self.other_scale = self.scales[0].view(np.uint16) != self.scales[1].view(np.uint16)
        self.differs = self.other_scale | (our_bits != their_bits)
        self.worse = self.other_scale | (self.steps > 1)

    def rung_of_bits(self) -> Array:
        """For each bfloat16, its place among the format's values. Both zeros share one, and so do all NaNs."""
        values = np.arange(2**16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
        rungs: Array = np.searchsorted(codes.ladder(self.ours.fmt), values)
        rungs[np.isinf(values)] = 2 * NOT_A_NUMBER  # the operator saturates, so infinity is no rounding
        rungs[np.isnan(values)] = -NOT_A_NUMBER
        return rungs.astype(np.int16)

    def blocks_with(self, mask: Array) -> Array:
        """Which scales cover a true element. Only a block of zeros is quantized with scale byte 0."""
        side = self.ours
        pair = gq.mx_quant(mask.astype(np.float16), axes=side.axis, layout=side.layout, group_ends=side.group_ends)
        blocks: Array = next(part for part in pair if part is not None).scales.view(np.uint8) != 0
        return blocks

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


def explain_side(ours: gq.MxTensor[Array], dump: Mapping[str, Array], gate: Array, up: Array) -> int:
    """`dump` is the other implementation's data and scales, in that order, by name."""
    data, scales = dump.values()
    title = " and ".join(dump)
    if not differing_bytes(ours.data, data) and not differing_bytes(ours.scales, scales):
        print(f"{title}: equal ({counted(ours.shape[0] * ours.shape[1], 'element')})")
        return EQUAL

    with progress(f"comparing {title}", 5, "step") as bar:
        found, blocks = SideDifferences(ours, replace(ours, data=data, scales=scales)), []
        for mask in (np.ones(ours.shape, bool), found.differs, found.worse, found.other_scale):
            bar.update()
            blocks.append(found.blocks_with(mask))
    used = blocks[0]
    differing, worse, rescaled = (int(mask.sum()) for mask in blocks[1:])
    print(f"{title}: {differing:,} of {counted(int(used.sum()), 'block')} differ")
    if differing:
        print(
            f"  {differing - worse:,} by at most one rounding step, {worse - rescaled:,} by more, {rescaled:,} in scale"
        )
        first = first_true(found.differs)
        found.show_block("first", first, gate, up)
        if worse and not any(found.worse[place] for place in found.block_at(*first)[1]):
            found.show_block("first by more than a step", first_true(found.worse), gate, up)

    stale = np.argwhere((scales.view(np.uint8) != ours.scales.view(np.uint8)) & ~used)
    if len(stale):
        print(f"  scale padding should be 0, but is not in {counted(len(stale), 'byte')}, first at {stale[0].tolist()}")
    elif not differing:
        print("  only the encodings of NaN elements differ")
    return WORSE if worse or len(stale) else ONE_STEP
