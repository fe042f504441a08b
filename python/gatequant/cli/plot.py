"""Draws the figures of `gatequant report`."""

import math

from matplotlib.figure import Figure

from gatequant.cli.console import printable
from gatequant.cli.quality import Setting
from gatequant.cli.summary import AXIS_NAMES, Measured, ranked_tensors

PANELS = {
    "median_row_snr_db": "signal to noise of the median row, dB",
    "saturated_percent": "saturated, % of elements",
    "underflow_percent": "underflowed, % of elements",
}
LONGEST_LABEL = 36


def label(name: str) -> str:
    text = printable(name.removesuffix(".weight"))
    return text if len(text) <= LONGEST_LABEL else f"…{text[1 - LONGEST_LABEL :]}"


def draw(measured: Measured) -> Figure:
    """A line for each format and scale rule, with a mark on it for each tensor and axis."""
    lines = list(dict.fromkeys(setting[:2] for one in measured.values() for setting in one.results))
    formats = list(dict.fromkeys(fmt for fmt, _ in lines))
    figure = Figure(figsize=(13, 1.5 + 0.25 * len(lines)), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True, width_ratios=[2, 1, 1])
    for panel, (field, title) in zip(panels, PANELS.items(), strict=True):
        for (axis, blocks), shift, marker in zip(AXIS_NAMES.items(), (-0.15, 0.15), "os", strict=True):
            marks = [
                (getattr(quality, field), lines.index(setting[:2]) + shift)
                for one in measured.values()
                for setting, quality in one.results.items()
                if setting.axis == axis
            ]
            if marks:
                panel.plot(*zip(*marks, strict=True), marker, markersize=4, alpha=0.8, label=f"blocks {blocks}")
        for line, (fmt, _) in enumerate(lines):
            if formats.index(fmt) % 2 == 0:
                panel.axhspan(line - 0.5, line + 0.5, color="0.95", linewidth=0, zorder=0)
        panel.set_xlabel(title)
        panel.grid(axis="x", alpha=0.4)

    if len(measured) > 1:
        ranked = ranked_tensors(measured)
        for line, mode in enumerate(lines):
            worst = [ranked[setting][0] for axis in AXIS_NAMES if (setting := Setting(*mode, axis)) in ranked]
            snr, name = min(worst, default=(math.inf, ""))
            if math.isfinite(snr):
                panels[0].text(snr, line, f"{label(name)}   ", ha="right", va="center", size=7, parse_math=False)
        low, high = panels[0].get_xlim()
        panels[0].set_xlim(low - 0.55 * (high - low), high)  # room for the labels
    panels[0].set_yticks(range(len(lines)), [f"{fmt} {rule}" for fmt, rule in lines])
    panels[0].set_ylim(len(lines) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    several = f"{len(measured)} tensors: a mark for each, and the worst one named"
    figure.suptitle(printable(next(iter(measured))) if len(measured) == 1 else several, parse_math=False)
    return figure
