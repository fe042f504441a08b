"""Times cases through the C interface, with the program built from time_calls.cc."""

import os
import subprocess
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from cases import Case
from tqdm import tqdm

ROUNDS = 3
MILLISECONDS = 10


@dataclass(frozen=True)
class Timing:
    seconds: float
    bytes: int  # read and written
    limit: float  # the bytes a second of the same reads and writes with no arithmetic, from main memory

    @property
    def bandwidth(self) -> float:
        return self.bytes / self.seconds

    @property
    def share_of_limit(self) -> float:
        return self.bandwidth / self.limit


def time_cases(program: Path, isa: str, cases: list[Case]) -> dict[Case, Timing]:
    """Each one's best median, over rounds of them all."""
    limits = {case.traffic: replace(case, call="limit", workers=0).at(4096, 7168) for case in cases}
    jobs = [*cases, *limits.values()]
    traffic = [*(case.traffic for case in cases), *limits]
    best: dict[Case, tuple[float, int]] = {}
    environment = os.environ | {"GATEQUANT_ISA": isa}
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as timer:
        assert timer.stdout is not None
        for case, (reads, writes) in tqdm(list(zip(jobs, traffic, strict=True)) * ROUNDS, desc=isa, disable=None):
            words = asdict(case) | {"reads": reads, "writes": writes, "milliseconds": MILLISECONDS}
            print(*(f"{key}={value}" for key, value in words.items()), file=timer.stdin, flush=True)
            seconds, moved = timer.stdout.readline().split()
            best[case] = min(best.get(case, (float("inf"), 0)), (float(seconds), int(moved)))
    bandwidth = {mix: best[case][1] / best[case][0] for mix, case in limits.items()}
    return {case: Timing(*best[case], bandwidth[case.traffic]) for case in cases}
