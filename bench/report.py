"""The sweep's table, plot and ranking."""

import csv
import re
import statistics
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from cases import DEFAULTS, HEADLINE, LAUNCH_SIZED, OTHER_FORMATS, SMALL, Case
from native import Timing

import gatequant as gq

CONTESTS = [*DEFAULTS.values(), *(case.at(**SMALL) for case in DEFAULTS.values())]
BEYOND_CACHE = 64e6
NAMES = {
    "dual_axis": "swiglu_mx_quant_with_dual_axis",
    "gate_gelu": "gate_gelu_quant",
    "mx": "mx_quant",
    "glu_mx": "glu_mx_quant",
    "backward": "glu_backward_mx_quant",
    "glu_quant": "glu_quant",
    "quant": "quant",
    "fake": "fake_quant",
    "dequantize": "dequantize",
}


def describe_machine() -> str:
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.M))
    name = f"{cpu['model name']} (family {cpu['cpu family']}, model {cpu['model']})" if "model name" in cpu else "Arm"
    return f"{name}, {gq.default_workers()} threads, {gq.cpu_isa()}, torch {torch.__version__}"


def spread(ratios: dict[Case, float]) -> str:
    worst = max(ratios, key=ratios.__getitem__)
    return f"median {statistics.median(ratios.values()):.2f}x, at most {ratios[worst]:.2f}x (`{worst}`)"


@dataclass
class Results:
    from_c: dict[str, dict[Case, Timing]]  # by instruction set, the widest first
    from_python: dict[Case, dict[str, float]]

    @property
    def widest(self) -> dict[Case, Timing]:
        return next(iter(self.from_c.values()))

    def table(self) -> Iterable[str]:
        shares = [f"of the limit, {isa}" for isa in self.from_c]
        head = ["call", "ms", "GB/s", *shares, "x eager", "x compiled", "small: µs", "small: x compiled"]
        yield f"| {' | '.join(head)} |"
        yield "|---" + "|--:" * (len(head) - 1) + "|"
        for case in DEFAULTS.values():
            timing, large, small = self.widest[case], self.from_python[case], self.from_python[case.at(**SMALL)]
            cells = [
                f"`{NAMES[case.call]}`",
                f"{timing.seconds * 1e3:.1f}",
                f"{timing.bandwidth / 1e9:.0f}",
                *(f"{timings[case].share_of_limit:.0%}" for timings in self.from_c.values()),
                *(f"{large[peer] / large['default']:.1f}" for peer in ("eager", "compiled")),
                f"{small['default'] * 1e6:.0f}",
                f"{small['compiled'] / small['default']:.1f}",
            ]
            yield f"| {' | '.join(cells)} |"

    def costs(self, usual: Callable[[Case], Case], unit: Callable[[Case], float] = lambda case: 1) -> dict[Case, float]:
        """Each large case's time a unit, over that of the more usual case that it maps to."""
        timings = self.widest
        pairs = {case: usual(case) for case, timing in timings.items() if timing.bytes > BEYOND_CACHE}
        return {
            case: timings[case].seconds / unit(case) / (timings[base].seconds / unit(base))
            for case, base in pairs.items()
            if base != case and base in timings
        }

    def comparisons(self) -> Iterable[tuple[str, dict[Case, float]]]:
        timings = self.widest

        def written(case: Case) -> float:
            return timings[case].bytes - case.values * case.traffic[0]

        for isa, on_isa in self.from_c.items():
            modes = [c for c in on_isa if c.call == "dual_axis" and c.values == HEADLINE.values and not c.workers]
            ratios = {case: on_isa[case].seconds / on_isa[HEADLINE].seconds for case in modes}
            yield f"The dual-axis operator's other modes against its default, on {isa}", ratios
        yield (
            "Other shapes against the table's, for each value",
            self.costs(lambda c: c.at(HEADLINE.rows, HEADLINE.cols), lambda c: c.values),
        )
        yield "`gemm` against `plain`", self.costs(lambda c: replace(c, layout="plain") if c.layout == "gemm" else c)
        yield (
            "256 groups against none, for each byte written",
            self.costs(lambda c: replace(c, groups=0) if c.groups == 256 else c, written),
        )
        for fmt in OTHER_FORMATS:
            ratios = self.costs(lambda c: replace(c, fmt="e4m3"))
            yield f"`{fmt}` against `e4m3`", {c: ratio for c, ratio in ratios.items() if c.fmt == fmt}
        yield (
            "Stochastic rounding against nearest",
            self.costs(lambda c: replace(c, rounding="rint") if c.rounding == "stochastic" else c),
        )
        for variant in ("square", "hadamard", "search"):
            ratios = self.costs(lambda c: replace(c, variant="none"))
            yield f"With `{variant}` against without", {c: ratio for c, ratio in ratios.items() if c.variant == variant}
        yield "Zeros, subnormals or NaNs against normal data", self.costs(lambda c: replace(c, data="normal"))
        yield "One thread against all", self.costs(lambda c: replace(c, workers=0))
        small = [case for case, timing in timings.items() if case.workers == 1 and timing.bytes < BEYOND_CACHE]
        yield (
            "All threads against one, on 1 to 64 rows",
            {case: timings[replace(case, workers=0)].seconds / timings[case].seconds for case in small},
        )
        large = [case for case, timing in timings.items() if timing.bytes > BEYOND_CACHE]
        widest, *narrower = self.from_c
        for isa in narrower:
            yield f"{isa} against {widest}", {c: self.from_c[isa][c].seconds / timings[c].seconds for c in large}
        for host in ("torch", "numpy"):
            ratios = {c: self.from_python[c][host] / timings[c].seconds for c in large if c in self.from_python}
            yield f"From {host} against from C", ratios

    def against_headline(self, isa: str) -> dict[Case, float]:
        timings = self.from_c[isa]
        cells = (case for case in timings if case.values >= LAUNCH_SIZED and not case.workers)
        return {case: timings[case].bandwidth / timings[HEADLINE].bandwidth for case in cells}

    def summary(self) -> str:
        limit = self.widest[HEADLINE].limit / 1e9
        lines = [f"{describe_machine()}. The limit for the dual-axis operator's traffic is {limit:.0f} GB/s.", ""]
        lines += [*self.table(), "", "Time against a more usual case, on large inputs unless it says otherwise:", ""]
        lines += [f"- {title}: {spread(ratios)}." for title, ratios in self.comparisons()]
        for isa in self.from_c:
            shares = self.against_headline(isa)
            worst = min(shares, key=shares.__getitem__)
            lines.append(
                f"- On {isa}, {sum(share < 0.5 for share in shares.values())} of {len(shares)} cells move under half "
                f"the dual-axis operator's bytes a second; the least is {shares[worst]:.0%} (`{worst}`)."
            )
        return "\n".join(lines)

    def worst_cells(self) -> str:
        lines = []
        for isa, timings in self.from_c.items():
            shares = self.against_headline(isa)
            lines.append(f"Farthest from the limit on {isa}:")
            for case in sorted(shares, key=lambda case: timings[case].share_of_limit)[:12]:
                lines.append(f"  {timings[case].share_of_limit:4.0%} {timings[case].bandwidth / 1e9:5.1f} GB/s  {case}")
        return "\n".join(lines)

    def write_csv(self, path: Path) -> None:
        with path.open("w", newline="") as file:
            names = ["through", "isa", *(field.name for field in fields(Case)), "seconds", "bytes", "limit"]
            writer = csv.DictWriter(file, names)
            writer.writeheader()
            for isa, timings in self.from_c.items():
                writer.writerows({"through": "c", "isa": isa} | asdict(c) | asdict(t) for c, t in timings.items())
            for case, contest in self.from_python.items():
                rows = ({"through": name, "isa": gq.cpu_isa(), "seconds": time} for name, time in contest.items())
                writer.writerows(row | asdict(case) for row in rows)

    def plot(self, path: Path) -> None:
        figure, axes = plt.subplots(figsize=(9, 4.2), layout="constrained")
        places = {call: place for place, call in enumerate(NAMES)}
        for index, (isa, timings) in enumerate(self.from_c.items()):
            cells = [case for case, timing in timings.items() if timing.bytes > BEYOND_CACHE and not case.workers]
            heights = [places[case.call] + 0.3 * index - 0.15 for case in cells]
            axes.scatter([100 * timings[case].share_of_limit for case in cells], heights, s=14, alpha=0.5, label=isa)
        axes.axvline(100, color="black", linewidth=1)
        axes.set_yticks(list(places.values()), list(NAMES.values()))
        axes.invert_yaxis()
        axes.set_xlim(left=0)
        axes.set_xlabel("% of the memory limit; a dot for each setting and shape that is larger than the cache")
        axes.legend(loc="upper left")
        figure.suptitle(describe_machine(), fontsize=10)
        figure.savefig(path, dpi=100)

    def publish(self, docs: Path) -> None:
        page = docs / "benchmarks.md"
        before, _, after = re.split(r"<!-- figures: .* -->", page.read_text())
        page.write_text(f"{before}<!-- figures: start -->\n{self.summary()}\n<!-- figures: end -->{after}")
        self.plot(docs / "limit.png")
