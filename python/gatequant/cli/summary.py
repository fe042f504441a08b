"""What `gatequant report` prints."""

import json
import math
import statistics
from collections.abc import Mapping
from typing import TypeAlias

from gatequant.cli.console import counted, print_table, printable
from gatequant.cli.quality import Measurement, Quality, Setting, snr_text

Measured: TypeAlias = Mapping[str, Measurement]

AXIS_NAMES = {"row": "along rows", "col": "down columns"}
WORST_SHOWN = 5


def ranked_tensors(measured: Measured) -> dict[Setting, list[tuple[float, str]]]:
    """For each setting, the tensors that have a signal, with their median row's figure: the worst first."""
    ranked: dict[Setting, list[tuple[float, str]]] = {}
    for name, measurement in measured.items():
        for setting, quality in measurement.results.items():
            if not math.isnan(quality.median_row_snr_db):
                ranked.setdefault(setting, []).append((quality.median_row_snr_db, name))
    return {setting: sorted(figures) for setting, figures in ranked.items()}


def typical(figures: list[tuple[float, str]]) -> float:
    return statistics.median_low(snr for snr, _ in figures)


def shortfalls(measured: Measured) -> list[tuple[float, str]]:
    """How many dB each tensor is below the typical one, on average over the settings: the worst first."""
    gaps: dict[str, list[float]] = {}
    for figures in ranked_tensors(measured).values():
        usual = typical(figures)
        for snr, name in figures:
            if math.isfinite(usual - snr):
                gaps.setdefault(name, []).append(usual - snr)
    return sorted(((statistics.fmean(values), name) for name, values in gaps.items()), reverse=True)


def print_summary(measured: Measured) -> None:
    ranked, several = ranked_tensors(measured), len(measured) > 1
    print(f"Signal to noise of the median row, in dB, for {counted(len(measured), 'tensor')}")
    for axis, blocks in AXIS_NAMES.items():
        best: dict[str, Setting] = {}
        for setting in sorted((one for one in ranked if one.axis == axis), key=lambda one: -typical(ranked[one])):
            best.setdefault(setting.fmt, setting)
        table = [["format", "best scale rule", *(["worst tensor", "its dB", "typical dB"] if several else ["dB"])]]
        for setting in best.values():
            worst, name = ranked[setting][0]
            figures = [name, snr_text(worst)] if several else []
            table.append([setting.fmt, setting.scale_rule, *figures, snr_text(typical(ranked[setting]))])
        if best:
            print(f"Blocks {blocks}, best first:")
            print_table(table, text_columns=3 if several else 2)
    if hardest := [(name, f"{gap:.2f}") for gap, name in shortfalls(measured)[:WORST_SHOWN] if gap > 0]:
        print("Hardest tensors, by their mean dB below the typical one:")
        print_table(hardest, text_columns=1)
    problems = {
        "Blocks that come back as NaN or infinity are left out": [
            name for name, one in measured.items() if any(quality.lost for quality in one.results.values())
        ],
        "Some formats are left out, for their width": [name for name, one in measured.items() if one.refused],
    }
    for problem, names in problems.items():
        if names:
            print(f"{problem}, in {counted(len(names), 'tensor')}: the first is {printable(names[0])}")


def cells(quality: Quality) -> list[str]:
    shares = (quality.saturated_percent, quality.underflow_percent)
    snrs = snr_text(quality.median_row_snr_db), snr_text(quality.whole_snr_db)
    return [*snrs, *("-" if math.isnan(share) else f"{share:.3f}%" for share in shares)]


def print_details(title: str, measurement: Measurement) -> None:
    results, headings = measurement.results, ["median dB", "whole dB", "saturated", "underflow"]
    axes = list(dict.fromkeys(setting.axis for setting in results))
    table = [["", "", *(axis for axis in axes for _ in headings)], ["format", "scale rule", *headings * len(axes)]]
    for fmt, rule in dict.fromkeys(setting[:2] for setting in results):
        table.append([fmt, rule, *(cell for axis in axes for cell in cells(results[Setting(fmt, rule, axis)]))])
    print(printable(title))
    print_table(table, text_columns=2)
    for axis in axes:
        if lost := max(quality.lost for setting, quality in results.items() if setting.axis == axis):
            print(f"  {axis}: up to {counted(lost, 'element')} come back as NaN or infinity, and are left out above")
    for fmt, reason in measurement.refused.items():
        print(f"  no {fmt}: {reason}")


def print_json(measured: Measured) -> None:
    def figure(value: float) -> float | str | None:
        return None if math.isnan(value) else "exact" if value == math.inf else value

    tensors = {
        name: {
            "results": [
                {"format": setting.fmt, "scale_rule": setting.scale_rule, "axis": setting.axis}
                | {key: figure(value) for key, value in quality._asdict().items()}
                for setting, quality in measurement.results.items()
            ],
            "refused": measurement.refused,
        }
        for name, measurement in measured.items()
    }
    print(json.dumps({"tensors": tensors}, indent=1, allow_nan=False))
