"""Writes a new folder, on several threads, and lets it appear only when it is whole."""

import json
import os
import shutil
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import gatequant as gq
from gatequant.cli.checkpoints.encoding import Entries, Job
from gatequant.cli.checkpoints.folder import CONFIG, INDEX, Folder
from gatequant.cli.console import CommandError, progress, size_text
from gatequant.cli.files import explained, lay_out, partial_name

MOST_THREADS = 8  # enough for any disk, and each holds a band in memory


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise CommandError(f"{path} exists, and convert overwrites nothing: name a new folder")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A hidden folder that is renamed to `path` once it is on the disk, and removed on any failure."""
    partial = path.parent / partial_name()
    with explained("write", path):
        try:
            partial.mkdir()
            yield partial
            for written in (*partial.rglob("*"), partial):
                flush(written)
            refuse_existing(path)
            partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


class ShardWriter:
    """Every tensor's place is known beforehand, so jobs can write in any order, and hold nothing back."""

    def __init__(self, source: Folder, jobs: Sequence[Job]) -> None:
        names = {file: name for name, file in source.shards.items()}
        self.entries: dict[str, Entries] = {name: {} for name in source.shards}
        self.shard_of: dict[str, str] = {}
        self.shards_of_job: list[tuple[Job, set[str]]] = []
        for job in jobs:
            for weight in job.weights:
                entries = job.entries(weight)
                self.entries[names[weight.file]] |= entries
                self.shard_of |= dict.fromkeys(entries, names[weight.file])
            self.shards_of_job.append((job, {names[weight.file] for weight in job.weights}))
        self.shards_of_job.sort(key=lambda pair: min(pair[1]))
        self.size = sum(size for entries in self.entries.values() for _, _, size in entries.values())
        self.positions: dict[str, int] = {}
        self.stopping = threading.Event()

    def write(self, folder: Path) -> None:
        for shard, entries in self.entries.items():
            header, starts = lay_out(entries, {"format": "pt"})
            (folder / shard).parent.mkdir(parents=True, exist_ok=True)
            (folder / shard).write_bytes(header)
            self.positions |= starts
        unfinished = Counter(shard for _, shards in self.shards_of_job for shard in shards)
        with progress("converting", self.size) as bar:
            pool = ThreadPoolExecutor(min(gq.default_workers(), MOST_THREADS))
            try:
                running = [(pool.submit(self.run, job, folder, bar), shards) for job, shards in self.shards_of_job]
                for future, shards in running:
                    future.result()
                    unfinished.subtract(shards)
                    for shard in shards:
                        if not unfinished[shard]:
                            flush(folder / shard)  # the disk works while later shards are computed
            finally:
                self.stopping.set()
                pool.shutdown(cancel_futures=True)

    def run(self, job: Job, folder: Path, bar: Any) -> None:
        for name, array in job.pieces():
            if self.stopping.is_set():
                return
            with (folder / self.shard_of[name]).open("r+b") as file:
                file.seek(self.positions[name])
                self.positions[name] += file.write(array.ravel().view(np.uint8).data)
            with bar.get_lock():
                bar.update(array.nbytes)


def write_folder(source: Folder, path: Path, jobs: Sequence[Job], config: object, copied: Sequence[Path]) -> int:
    """Returns the bytes of the tensors written."""
    writer = ShardWriter(source, jobs)
    with new_folder(path) as folder:
        if writer.size > (free := shutil.disk_usage(folder).free):
            raise OSError(f"it takes {size_text(writer.size)}, and the disk has {size_text(free)} free")
        for name in copied:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with explained("copy", source.path / name):
                shutil.copyfile(source.path / name, folder / name)
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        if source.has_index:
            index = {"metadata": {"total_size": writer.size}, "weight_map": writer.shard_of}
            (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
        writer.write(folder)
    return writer.size
