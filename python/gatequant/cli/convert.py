"""Convert a Hugging Face checkpoint folder to another number format."""

import argparse
import math
import signal
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from gatequant.cli.checkpoints.config import new_config
from gatequant.cli.checkpoints.encoding import Job, ToBfloat16, ToBlocks
from gatequant.cli.checkpoints.folder import Folder
from gatequant.cli.checkpoints.formats import FORMATS, Format
from gatequant.cli.checkpoints.selection import LOADERS, Selection, select
from gatequant.cli.checkpoints.stacking import Stack, restacked, unstacked
from gatequant.cli.checkpoints.weights import QuantizedWeight, Weight, read_weights
from gatequant.cli.checkpoints.writing import refuse_existing, write_folder
from gatequant.cli.console import CommandError, Stopped, counted, print_table, printable, size_text
from gatequant.cli.quality import snr_text

TARGETS = [*FORMATS, "bfloat16"]
WORST_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    rules = "; ".join(f"{fmt.name}: {', '.join(fmt.scale_rules)}" for fmt in FORMATS.values())
    parser.add_argument("source", type=Path, help="a folder with config.json and safetensors weights")
    parser.add_argument("destination", type=Path, help="the folder to make; it must not exist")
    parser.add_argument("--to", required=True, choices=TARGETS)
    parser.add_argument("--scale-rule", metavar="RULE", help=f"the first is the default ({rules})")
    parser.add_argument(
        "--skip", action="append", default=[], metavar="PATTERN", help="leave these tensors alone; may be repeated"
    )
    parser.add_argument(
        "--for", dest="loader", choices=LOADERS, help="also quantize what only this loader takes (default: suit both)"
    )
    parser.set_defaults(main=main)


def plan(weights: Sequence[Weight], selection: Selection, fmt: Format | None, scale_rule: str | None) -> list[Job]:
    jobs: list[Job] = [ToBlocks(group, fmt, scale_rule) if fmt else ToBfloat16(group) for group in selection.groups]
    chosen = {weight.name for group in selection.groups for weight in group}
    for weight in weights:
        if weight.name not in chosen:  # a config describes one format, so a quantized weight cannot stay as it is
            jobs.append(ToBfloat16([weight]) if isinstance(weight, QuantizedWeight | Stack) else Job([weight]))
    return jobs


def names_by_reason(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    return names


def some_of(names: Sequence[str]) -> str:
    return printable(min(names) + (f" and {len(names) - 1:,} more" if len(names) > 1 else ""))


def print_errors(jobs: Sequence[Job]) -> None:
    measured = sorted((snr, name) for job in jobs for name, snr in job.snr_db.items() if not math.isnan(snr))
    if measured:
        print(
            f"Signal to noise of the median row, in dB: typically {snr_text(measured[len(measured) // 2][0])}. Worst:"
        )
        print_table([(name, snr_text(snr)) for snr, name in measured[:WORST_SHOWN]], text_columns=1)


def convert(args: argparse.Namespace) -> None:
    fmt = FORMATS.get(args.to)
    if args.scale_rule is not None and (fmt is None or args.scale_rule not in fmt.scale_rules):
        rules = " or ".join(fmt.scale_rules) if fmt else "none"
        raise CommandError(f'--scale-rule is "{args.scale_rule}", but {args.to} takes {rules}')
    if args.loader and fmt is None:
        raise CommandError("--for needs a quantized format: every loader takes bfloat16")
    refuse_existing(args.destination)
    source = Folder(args.source)
    weights, calibrated = read_weights(source)
    loaders = [args.loader] if args.loader else ["transformers"] if args.to == "mxfp6" else LOADERS
    model_type = source.config.get("model_type")
    weights = unstacked(weights, model_type, loaders) if fmt else restacked(weights, model_type)
    selection = select(weights, fmt, model_type, args.skip, loaders)
    left_alone = [f"{some_of(names)}: {reason}" for reason, names in names_by_reason(selection.reasons).items()]
    if not selection.groups:
        raise CommandError(f"{args.source} has no weight to convert ({'; '.join(left_alone) or 'it has no matrix'})")
    copied, left_behind = source.other_files()
    jobs, config = plan(weights, selection, fmt, args.scale_rule), new_config(source.config, fmt, selection)
    size = write_folder(source, args.destination, jobs, config, copied)

    before = sum(file.mapped.nbytes for file in source.shards.values())
    converted = counted(sum(map(len, selection.groups)), "weight")
    print(f"{printable(args.destination)}: {size_text(size)}, from {size_text(before)}, with {converted} in {args.to}")
    print_errors(jobs)
    if left_alone:
        print("Left unquantized:" if fmt else "Not converted, unless they were quantized:", *left_alone, sep="\n  ")
    if calibrated:
        print(f"Dropped, since the new config has no calibrated scales: {some_of(calibrated)}")
    if left_behind:
        print(f"Not copied: {printable(', '.join(left_behind))}")
    old_dtype, new_dtype = (one.get("dtype") or one.get("torch_dtype") for one in (source.config, config))
    if fmt and old_dtype not in (None, new_dtype):
        print(
            f"The config's dtype is now {new_dtype}, not {printable(old_dtype)}: transformers needs that for {args.to}"
        )


def main(args: argparse.Namespace) -> int:
    try:
        convert(args)
    except Stopped as stopped:
        outcome = "is whole" if args.destination.exists() else "was not written"
        cause = signal.Signals(stopped.args[0]).name
        print(f"gatequant: stopped by {cause}; {printable(args.destination)} {outcome}", file=sys.stderr)
        raise
    return 0
