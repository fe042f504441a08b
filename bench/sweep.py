"""Times every call on the CPU, through C, torch and NumPy, beside the memory limit and PyTorch."""

import argparse
import ctypes
from functools import partial
from pathlib import Path

import calls
import cases
import native
import report
from cases import Case
from peers import peers
from timing import Call, race
from tqdm import tqdm

import gatequant as gq

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def keep_freed_pages() -> None:
    """So that neither we nor the peers pay for page faults. overhead.py times those."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)


def time_in_python(case: Case) -> dict[str, float]:
    inputs = calls.make_inputs(case)
    hosts = {"torch": calls.bind(case, inputs), "numpy": calls.bind(case, list(map(calls.as_numpy, inputs)))}
    contest: dict[str, Call] = {host: partial(call, out=call()) for host, call in hosts.items()}
    if case in report.CONTESTS:
        contest |= {"default": hosts["torch"]} | peers(case, inputs)
    return race(contest, budget=0.1 if case in report.CONTESTS else 0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="gatequant_bench; the results go beside it")
    parser.add_argument("--full", action="store_true", help="time every setting at every shape through C (hours)")
    parser.add_argument("--publish", action="store_true", help="also rewrite the figures in docs/benchmarks.md")
    arguments = parser.parse_args()

    isas = ["avx512", "avx2"] if gq.cpu_isa() == "avx512" else [gq.cpu_isa()]
    from_c = {isa: native.time_cases(arguments.program, isa, cases.sweep(arguments.full)) for isa in isas}
    keep_freed_pages()
    python_cases = dict.fromkeys([*report.CONTESTS, *cases.at_every_shape([*cases.DEFAULTS.values(), *cases.SCHEMES])])
    from_python = {case: time_in_python(case) for case in tqdm(python_cases, desc="Python", disable=None)}

    results = report.Results(from_c, from_python)
    folder = arguments.program.parent
    results.write_csv(folder / "results.csv")
    results.plot(folder / "limit.png")
    print(results.summary(), results.worst_cells(), f"Every cell is in {folder / 'results.csv'}.", sep="\n\n")
    if arguments.publish:
        results.publish(Path(__file__).parents[1] / "docs")


if __name__ == "__main__":
    main()
