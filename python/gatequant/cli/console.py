"""Errors, progress and tables."""

from collections.abc import Sequence
from typing import NoReturn

from tqdm import tqdm

QUIET_SECONDS = 1.0


class CommandError(Exception):
    """Something that the user can put right. Its message is all that they see."""


def printable(text: object) -> str:
    """Spells out control characters, so that a file's text cannot drive the terminal or break a picture."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def progress(label: str, total: int, unit: str = "B") -> "tqdm[NoReturn]":
    """A bar on standard error that appears only on a terminal, and only for long work."""
    text, scaled = printable(label), unit == "B"
    return tqdm(desc=text, total=total, unit=unit, unit_scale=scaled, delay=QUIET_SECONDS, leave=False, disable=None)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_table(rows: Sequence[Sequence[object]], text_columns: int = 0) -> None:
    """Aligns the first `text_columns` to the left, and the rest to the right."""
    widths = [max(len(printable(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{printable(cell):{'<' if i < text_columns else '>'}{widths[i]}}" for i, cell in enumerate(row))
        print("  ".join(["", *cells]).rstrip())
