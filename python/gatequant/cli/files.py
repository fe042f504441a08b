"""Reads and writes safetensors files.

The safetensors package checks a file's header, but the bytes move here: its NumPy reader knows no 8-bit or
4-bit floats, and its writer can neither show progress nor be interrupted.
"""

import json
import math
import mmap
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from gatequant.cli.console import CommandError, progress

Array: TypeAlias = np.ndarray[Any, Any]

# NumPy has no packed FP4, so F4 is held as the library holds it: as bytes, with half as many columns.
DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U8": np.uint8,
    "F4": np.uint8,
}
CHUNK_BYTES = 32 << 20
MOST_LISTED = 40


def dtype_code(array: Array) -> str:
    return next(code for code, dtype in DTYPES.items() if array.dtype == dtype)


def chunks(array: Array) -> Iterator[memoryview]:
    data = array.ravel().view(np.uint8).data  # row-major, whatever the array's own order
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot {action} {path}: {error.strerror or error}") from None


def require_regular(path: Path) -> None:
    mode = path.stat().st_mode
    if not stat.S_ISREG(mode):
        raise OSError("it is a directory" if stat.S_ISDIR(mode) else "it is not a regular file")


class TensorFile:
    """A file's header. Tensors are read one at a time, when asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with explained("read", path):
            require_regular(path)
            try:
                with path.open("rb") as file, safe_open(path, "numpy"):
                    header_bytes = int.from_bytes(file.read(8), "little")
                    self.entries: dict[str, dict[str, Any]] = json.loads(file.read(header_bytes))
            except SafetensorError as error:
                raise CommandError(f"{path} is truncated, or is not a safetensors file ({error})") from None
        self.metadata: dict[str, str] = self.entries.pop("__metadata__", None) or {}
        self.data_start = 8 + header_bytes

    def describe(self, name: str) -> str:
        return f"{name} {self.entries[name]['dtype']} {self.entries[name]['shape']}"

    def error(self, problem: str) -> CommandError:
        contents = ", ".join(map(self.describe, sorted(self.entries)[:MOST_LISTED])) or "no tensors"
        if len(self.entries) > MOST_LISTED:
            contents += f" and {len(self.entries) - MOST_LISTED} more, which `gatequant info FILE` lists"
        return CommandError(f"{self.path}: {problem}; the file holds {contents}")

    def entry(self, name: str, option: str) -> dict[str, Any]:
        """`option` is the one that picks another name."""
        if name not in self.entries:
            raise self.error(f'no tensor is named "{name}" (choose one with {option})')
        return self.entries[name]

    @cached_property
    def mapped(self) -> Array:
        with explained("read", self.path), self.path.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8, offset=self.data_start)

    def bytes_of(self, name: str) -> Array:
        """A tensor's bytes where they lie in the file: they take no memory of our own."""
        return self.mapped[slice(*self.entries[name]["data_offsets"])]

    def read(self, name: str, option: str) -> Array:
        entry = self.entry(name, option)
        code, shape = entry["dtype"], entry["shape"]
        if code not in DTYPES or (code == "F4" and shape[-1] % 2):
            raise self.error(f"{self.describe(name)} is of a type that no operator uses")
        array: Array = np.empty([*shape[:-1], shape[-1] // 2] if code == "F4" else shape, DTYPES[code])
        bar = progress(f"reading {name}", array.nbytes)
        with explained("read", self.path), self.path.open("rb") as file, bar:
            file.seek(self.data_start + entry["data_offsets"][0])
            for chunk in chunks(array):
                if file.readinto(chunk) != len(chunk):
                    raise OSError("it shrank while it was being read")
                bar.update(len(chunk))
        return array


def lay_out(
    tensors: Mapping[str, tuple[str, Sequence[int], int]], metadata: Mapping[str, str]
) -> tuple[bytes, dict[str, int]]:
    """A file's header, and where in the file each tensor starts, from each one's dtype, shape and bytes."""
    header: dict[str, Any] = {"__metadata__": metadata}
    starts, offset = {}, 0
    for name in sorted(tensors, key=lambda name: -(tensors[name][2] // (math.prod(tensors[name][1]) or 1))):
        code, shape, size = tensors[name]  # the widest types come first, which keeps each tensor aligned
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [offset, offset + size]}
        starts[name], offset = offset, offset + size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, {name: 8 + len(text) + start for name, start in starts.items()}


def write_tensors(file: BinaryIO, tensors: Mapping[str, tuple[str, Array]], metadata: Mapping[str, str]) -> None:
    """Each tensor comes with its safetensors dtype."""
    entries = {
        name: (code, [*array.shape[:-1], 2 * array.shape[-1]] if code == "F4" else array.shape, array.nbytes)
        for name, (code, array) in tensors.items()
    }
    header, starts = lay_out(entries, metadata)
    file.write(header)
    with progress("writing", sum(array.nbytes for _, array in tensors.values())) as bar:
        for name in starts:
            for chunk in chunks(tensors[name][1]):
                bar.update(file.write(chunk))


def partial_name() -> str:
    return f".gatequant-{secrets.token_hex(8)}.partial"


@contextmanager
def replacing(path: Path, source: Path, force: bool, is_ours: Callable[[Path], bool]) -> Iterator[BinaryIO]:
    """A new file that takes `path`'s place only when it is whole. It never takes `source`'s."""
    with explained("write", path):
        existed = path.exists()
        if existed:
            require_regular(path)
            if path.samefile(source):
                raise OSError("it is the input file")
            if not os.access(path, os.W_OK):
                raise OSError("it is read-only")
            if not force and path.stat().st_size and not is_ours(path):
                raise OSError("it exists, and is not an earlier output of this command (--force replaces it)")
        target = Path(os.path.realpath(path))
        partial = target.with_name(partial_name())
        try:
            with partial.open("xb") as file:
                if existed:
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
