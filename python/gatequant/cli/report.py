"""Measure what each format, scale rule and axis does to your activations or weights."""

import argparse
import math
from collections.abc import Callable, Mapping
from pathlib import Path

from gatequant.cli import summary
from gatequant.cli.checkpoints.folder import Folder
from gatequant.cli.checkpoints.weights import QuantizedWeight, Weight, read_weights
from gatequant.cli.console import CommandError, counted, matches, progress
from gatequant.cli.exact import ACTIVATIONS
from gatequant.cli.files import TensorFile, replacing
from gatequant.cli.quality import AXES, SCALE_RULES, Matrix, Meter

PLOT_TYPES = (".png", ".svg", ".pdf")
CREATOR = "drawn by gatequant report"  # in a plot's metadata, so that we know it again
OTHER_NAMES = {"mxfp8": "e4m3", "mxfp6": "e2m3", "mxfp4": "e2m1"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, help="a safetensors file, or a checkpoint folder")
    add("--tensor", action="append", metavar="PATTERN", help="may be repeated (default: every float matrix)")
    add("--format", action="append", choices=[*SCALE_RULES, *OTHER_NAMES], help="may be repeated (default: all)")
    add("--axis", choices=["both", *AXES], help="default: both for a file, row for a folder")
    add("--activation", choices=ACTIVATIONS, help="the tensors are gate and up halves: apply this first")
    add("--gate", choices=["left", "right"], help="the half that is activated (default: left)")
    add("--group-index", metavar="NAME", help="default: group_index, if it is there; '' for none")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--all", action="store_true", help="after the summary, print each tensor's table")
    output.add_argument("--json", action="store_true", help="print every figure as JSON, and nothing else")
    add("--plot", type=Path, metavar="FILE", help=f"also draw the figures: {', '.join(PLOT_TYPES)}")
    add("--force", action="store_true", help="replace the plot's file, whoever wrote it")
    parser.set_defaults(main=main)


class Input:
    """The tensors of a file or of a folder."""

    def __init__(self, path: Path) -> None:
        self.is_folder = path.is_dir()
        self.error: Callable[[str], CommandError] = lambda problem: CommandError(f"{path}: {problem}")
        if self.is_folder:
            weights = read_weights(Folder(path))[0]
        else:
            file = TensorFile(path)
            weights, self.error = [Weight.of(file, name) for name in file.entries], file.error
        self.tensors = {weight.name: weight for weight in sorted(weights, key=lambda weight: weight.name)}

    def choose(self, patterns: list[str] | None) -> dict[str, Weight]:
        matrices = [name for name, weight in self.tensors.items() if weight.is_float and len(weight.shape) >= 2]
        names = [] if patterns else matrices
        for pattern in patterns or ():
            found = [pattern] if pattern in self.tensors else [name for name in matrices if matches(name, pattern)]
            if not found:
                raise self.error(f'no tensor is named "{pattern}" (choose one with --tensor)')
            names += found
        if not names:
            raise self.error("there is no float32, float16 or bfloat16 matrix")
        for name in names:
            if not self.tensors[name].is_float or not self.tensors[name].shape:
                raise self.error(f"{name} is not a float32, float16 or bfloat16 matrix")
        return {name: self.tensors[name] for name in names}

    def group_ends(self, chosen: Mapping[str, Weight], name: str | None) -> dict[str, list[int]]:
        """The groups of those tensors that have any."""
        if name == "" or (name is None and "group_index" not in self.tensors):
            return {}
        index = self.tensors.get(name or "group_index")
        if index is None:
            raise self.error(f'no tensor is named "{name}" (choose one with --group-index)')
        if index.code not in ("I64", "I32") or len(index.shape) != 1:
            raise self.error(f"{index.name} must be an int64 or int32 vector of end rows")
        ends: list[int] = index.stored().ravel().tolist()
        covered = [key for key, weight in chosen.items() if ends[-1:] == [len(weight.data)]]
        owners = covered if covered and name is None else list(chosen)
        for owner in owners:
            if (last := [0, *ends][-1]) != (rows := len(chosen[owner].data)):
                raise self.error(f"the groups end at row {last} of {owner}'s {rows}: give end rows, not counts")
        if sorted([0, *ends]) != [0, *ends]:
            raise self.error(f"the end rows in {index.name} must never be negative, and never decrease")
        return dict.fromkeys(owners, ends)


def title(weight: Weight, activation: str | None, ends: list[int] | None) -> str:
    stored = f"decoded from {weight.fmt.name}" if isinstance(weight, QuantizedWeight) else weight.code
    how = f"after {activation}(gate) * up" if activation else "as it is, with no activation"
    groups = "" if ends is None else f", in {counted(len(ends), 'group')}"
    return f"{weight.name} {stored} {list(weight.shape)}, {how}{groups}"


def report(source: Input, args: argparse.Namespace) -> summary.Measured:
    chosen = source.choose(args.tensor)
    groups = source.group_ends(chosen, args.group_index)
    formats = list(dict.fromkeys(OTHER_NAMES.get(fmt, fmt) for fmt in args.format or SCALE_RULES))
    axes = args.axis or ("row" if source.is_folder else "both")
    meter, measured = Meter(formats, axes, args.activation, args.gate or "left", for_weights=source.is_folder), {}
    with progress("measuring", sum(math.prod(weight.shape) for weight in chosen.values()), "value") as bar:
        for name, weight in chosen.items():
            rows = len(weight.data)
            matrix = Matrix((rows, weight.shape[-1]), weight.values, groups.get(name, [rows]))
            try:
                measured[name] = meter.measure(matrix, bar.update)
            except (TypeError, ValueError) as error:
                raise source.error(f"cannot quantize {name}: {error}") from None
    if not any(measurement.results for measurement in measured.values()):
        raise source.error(f"cannot quantize {name}: {'; '.join(measured[name].refused.values())}")
    if args.json:
        summary.print_json(measured)
        return measured
    summary.print_summary(measured)
    if args.all or len(measured) == 1:
        for name, measurement in measured.items():
            summary.print_details(title(chosen[name], args.activation, groups.get(name)), measurement)
    else:
        print("--all prints each tensor's table")
    return measured


def main(args: argparse.Namespace) -> int:
    if args.gate and not args.activation:
        raise CommandError("--gate needs --activation")
    source = Input(args.input)
    if args.plot is None:
        report(source, args)
        return 0
    if args.plot.suffix.lower() not in PLOT_TYPES:
        raise CommandError(f"--plot is {args.plot}, but must end in one of {', '.join(PLOT_TYPES)}")
    try:
        from gatequant.cli.plot import draw
    except ImportError as error:
        raise CommandError(f"--plot needs matplotlib: pip install matplotlib ({error})") from None
    with replacing(args.plot, args.input, args.force, lambda old: CREATOR.encode() in old.read_bytes()) as picture:
        figure = draw(report(source, args))
        figure.savefig(picture, format=args.plot.suffix[1:].lower(), metadata={"Creator": CREATOR})
    return 0
