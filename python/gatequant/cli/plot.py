"""Draws the figures of `gatequant report`."""

import itertools
from collections.abc import Callable, Mapping

from matplotlib.figure import Figure

from gatequant.cli.console import printable
from gatequant.cli.operators import FORMATS
from gatequant.cli.quality import AXES, SCALE_RULES, Quality, Setting

PANELS: dict[str, Callable[[Quality], float]] = {
    "signal to noise, dB": Quality.snr_db,
    "saturated, % of elements": lambda quality: quality.percent(quality.saturated),
    "underflowed, % of elements": lambda quality: quality.percent(quality.underflowed),
}


def draw(measured: Mapping[str, Mapping[Setting, Quality]]) -> Figure:
    """A line for each format and scale rule, with a mark on it for each tensor and axis."""
    lines = list(itertools.product(FORMATS, SCALE_RULES))
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for panel, (label, figure_of) in zip(panels, PANELS.items(), strict=True):
        for axis, shift, marker, name in zip(AXES, (-0.15, 0.15), "os", ("along rows", "down columns"), strict=True):
            marks = [
                (figure_of(results[Setting(fmt, rule, axis)]), line + shift)
                for results in measured.values()
                for line, (fmt, rule) in enumerate(lines)
                if Setting(fmt, rule, axis) in results
            ]
            panel.plot(*zip(*marks, strict=True), marker, markersize=4, alpha=0.8, label=f"blocks {name}")
        for first in range(0, len(lines), 2 * len(SCALE_RULES)):
            panel.axhspan(first - 0.5, first + len(SCALE_RULES) - 0.5, color="0.95", zorder=0)
        panel.set_xlabel(label)
        panel.grid(axis="x", alpha=0.4)
    panels[0].set_yticks(range(len(lines)), [f"{fmt} {rule}" for fmt, rule in lines])
    panels[0].set_ylim(len(lines) - 0.5, -0.5)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    title = next(iter(measured)) if len(measured) == 1 else f"{len(measured)} tensors, a mark for each"
    figure.suptitle(printable(title), parse_math=False)
    return figure
