"""Errors, progress and tables."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NoReturn

from tqdm import tqdm

QUIET_SECONDS = 1.0


class CommandError(Exception):
    """Something that the user can put right. Its message is all that they see."""


class Stopped(BaseException):
    """Raised by a signal, so that unfinished files are removed on the way out. It holds the signal's number."""


def printable(text: object) -> str:
    """Spells out control characters, so that a file's text cannot drive the terminal or break a picture."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def progress(label: str, total: int, unit: str = "B") -> "tqdm[NoReturn]":
    """A bar on standard error that appears only on a terminal, and only for long work."""
    text, scaled = printable(label), unit in ("B", "value")
    return tqdm(desc=text, total=total, unit=unit, unit_scale=scaled, delay=QUIET_SECONDS, leave=False, disable=None)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style pattern fits a tensor's name, or a run of its parts between dots."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def print_table(rows: Sequence[Sequence[object]], text_columns: int = 0) -> None:
    """Aligns the first `text_columns` to the left, and the rest to the right."""
    widths = [max(len(printable(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{printable(cell):{'<' if i < text_columns else '>'}{widths[i]}}" for i, cell in enumerate(row))
        print("  ".join(["", *cells]).rstrip())
