"""Measure what each MX format, scale rule and axis does to your activations."""

import argparse
import math
from pathlib import Path

from gatequant.cli.console import CommandError, counted, print_table, printable
from gatequant.cli.files import Array, TensorFile, replacing
from gatequant.cli.quality import AXES, EXACT_ACTIVATIONS, Measurement, Quality, Setting, measure

PLOT_TYPES = (".png", ".svg", ".pdf")
CREATOR = "drawn by gatequant report"  # in a plot's metadata, so that we know it again


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, help="a safetensors file of activations")
    parser.add_argument(
        "--tensor", action="append", metavar="NAME", help="may be repeated (default: every 16-bit or 32-bit matrix)"
    )
    parser.add_argument(
        "--activation", choices=EXACT_ACTIVATIONS, help="the tensors are gate and up halves: apply this first"
    )
    parser.add_argument("--gate", choices=["left", "right"], help="the half that is activated (default: left)")
    parser.add_argument("--group-index", metavar="NAME", help="default: group_index, if it is there; '' for none")
    parser.add_argument("--plot", type=Path, metavar="FILE", help=f"also draw the figures: {', '.join(PLOT_TYPES)}")
    parser.add_argument("--force", action="store_true", help="replace the plot's file, whoever wrote it")
    parser.set_defaults(main=main)


def cells(quality: Quality) -> list[str]:
    snr, shares = quality.snr_db(), [quality.percent(quality.saturated), quality.percent(quality.underflowed)]
    snr_text = "-" if math.isnan(snr) else "exact" if snr == math.inf else f"{snr:.2f}"
    return [snr_text, *("-" if math.isnan(share) else f"{share:.3f}%" for share in shares)]


def print_measurement(measurement: Measurement) -> None:
    results = measurement.results
    table = [
        ["", "", *(title for axis in AXES for title in (axis, axis, axis))],
        ["format", "scale rule", *["SNR dB", "saturated", "underflow"] * len(AXES)],
    ]
    for fmt, rule in dict.fromkeys(setting[:2] for setting in results):
        table.append([fmt, rule, *(cell for axis in AXES for cell in cells(results[Setting(fmt, rule, axis)]))])
    print_table(table, text_columns=2)
    for axis in AXES:
        if lost := max(quality.lost for setting, quality in results.items() if setting.axis == axis):
            print(f"  {axis}: up to {counted(lost, 'element')} come back as NaN or infinity, and are left out above")
    for fmt, reason in measurement.refused.items():
        print(f"  no {fmt}: {reason}")


def covered_by(ends: Array, file: TensorFile) -> list[str]:
    """The matrices whose last row is the last group's."""
    shapes = {name: entry["shape"] for name, entry in file.entries.items()}
    return [name for name, shape in shapes.items() if len(shape) >= 2 and math.prod(shape[:-1]) in ends.flat[-1:]]


def report(file: TensorFile, args: argparse.Namespace) -> dict[str, dict[Setting, Quality]]:
    names = args.tensor or [
        name
        for name, entry in sorted(file.entries.items())
        if entry["dtype"] in ("F32", "F16", "BF16") and len(entry["shape"]) >= 2
    ]
    if not names:
        raise file.error("there is no float32, float16 or bfloat16 matrix")
    for name in names:
        file.entry(name, "--tensor")
    groups = "group_index" if args.group_index is None and "group_index" in file.entries else args.group_index
    all_ends = file.read(groups, "--group-index") if groups else None
    owners = names
    if args.group_index is None and all_ends is not None:
        owners = covered_by(all_ends, file) or names

    measured = {}
    for name in names:
        ends = all_ends if name in owners else None
        try:
            measurement = measure(name, file.read(name, "--tensor"), ends, args.activation, args.gate or "left")
        except (TypeError, ValueError) as error:
            raise file.error(f"cannot quantize {name}: {error}") from None
        how = f"after {args.activation}(gate) * up" if args.activation else "as it is, with no activation"
        print(f"{printable(file.describe(name))}, {how}{'' if ends is None else ', in ' + counted(len(ends), 'group')}")
        print_measurement(measurement)
        measured[name] = measurement.results
    return measured


def main(args: argparse.Namespace) -> int:
    if args.gate and not args.activation:
        raise CommandError("--gate needs --activation")
    file = TensorFile(args.input)
    if args.plot is None:
        report(file, args)
        return 0
    if args.plot.suffix.lower() not in PLOT_TYPES:
        raise CommandError(f"--plot is {args.plot}, but must end in one of {', '.join(PLOT_TYPES)}")
    try:
        from gatequant.cli.plot import draw
    except ImportError as error:
        raise CommandError(f"--plot needs matplotlib: pip install matplotlib ({error})") from None
    with replacing(args.plot, file.path, args.force, lambda old: CREATOR.encode() in old.read_bytes()) as picture:
        draw(report(file, args)).savefig(picture, format=args.plot.suffix[1:].lower(), metadata={"Creator": CREATOR})
    return 0
