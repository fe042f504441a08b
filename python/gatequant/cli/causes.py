"""Names the mistakes that kernels commonly make, from the marks that they leave in a dump."""

from collections.abc import Iterator

import numpy as np

from gatequant.cli.files import Array

FEWEST_TO_JUDGE = 10  # so many errors fall on one side by chance once in 500 times


def differing_bytes(ours: Array, theirs: Array) -> int:
    return int(np.count_nonzero(ours.view(np.uint8) != theirs.view(np.uint8)))


def cures(remaining: int, present: int) -> bool:
    """Whether a change removes nine tenths of the differences. Rounding steps may account for the rest."""
    return 10 * remaining < present


def nibbles(data: Array) -> Array:
    return np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), -1)


def is_transposed(ours: Array, theirs: Array) -> bool:
    return cures(differing_bytes(ours, theirs.reshape(ours.shape[::-1]).T.copy()), differing_bytes(ours, theirs))


def of_data(ours: Array, theirs: Array, is_fp4: bool) -> Iterator[str]:
    ours, theirs = ours.view(np.uint8), theirs.view(np.uint8)
    if is_fp4 and cures(differing_bytes(ours, theirs << 4 | theirs >> 4), differing_bytes(ours, theirs)):
        yield "swapped nibbles (the even column belongs in the low four bits)"
    if is_transposed(ours, theirs) or (is_fp4 and is_transposed(nibbles(ours), nibbles(theirs))):
        yield "transposed data (it must be row-major, on both sides)"


def of_scales(ours: Array, theirs: Array, used: Array, data_is_right: bool) -> Iterator[str]:
    """`used` marks the scales that are not padding."""
    ours, theirs = ours.view(np.uint8), theirs.view(np.uint8)
    ordinary = used & (ours != 0) & (ours != 255)  # zeros and NaNs have fixed bytes, whatever the rule
    offsets, counts = np.unique(theirs[ordinary].astype(np.int16) - ours[ordinary], return_counts=True)
    wrong = differing_bytes(ours[used], theirs[used])
    if len(counts) and offsets[counts.argmax()] and cures(counts.sum() - counts.max(), counts.sum()):
        yield f"a constant scale offset (their scale bytes are ours {offsets[counts.argmax()]:+})"
    elif wrong and data_is_right:
        our_counts, their_counts = (np.bincount(scales.ravel(), minlength=256)[1:] for scales in (ours, theirs))
        if 2 * np.abs(our_counts - their_counts).sum() < wrong:
            yield "right data under misplaced scales (the same scale bytes, in another layout)"
        else:
            yield "right data under wrong scales"


def of_errors(ours: Array, theirs: Array) -> Iterator[str]:
    """Takes the values of the elements that are wrong."""
    ours, theirs = np.abs(ours.astype(np.float32)), np.abs(theirs.astype(np.float32))
    if len(ours) >= FEWEST_TO_JUDGE and (theirs < ours).all():
        yield "errors all toward zero (as from truncating where it should round)"
    if len(ours) >= FEWEST_TO_JUDGE and (theirs > ours).all():
        yield "errors all away from zero (as from rounding ties away, not to even)"
