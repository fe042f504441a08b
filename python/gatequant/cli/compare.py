"""Hold another implementation's outputs against ours."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import gatequant as gq
from gatequant.cli.causes import cures, differing_bytes
from gatequant.cli.console import CommandError, counted, printable, progress
from gatequant.cli.differences import EQUAL, WITHIN_BOUND, WRONG, Finding, explain_int8, explain_side
from gatequant.cli.files import Array, TensorFile, dtype_code
from gatequant.cli.operators import FORMAT_OF_DTYPE, GEGLU, SWIGLU, Operator, Options, add_operator_parsers, flag

SIDES: dict[Any, tuple[str, str]] = {"row": ("y1", "mx_scale1"), "col": ("y2", "mx_scale2")}
VERDICTS = {
    EQUAL: "equals ours",
    WITHIN_BOUND: "differs only within the activation's error bound",
    WRONG: "differs by more than the activation's error bound explains",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for operator, command in add_operator_parsers(parser):
        command.add_argument("dump", type=Path, help=f"a safetensors file with their {', '.join(operator.outputs)}")
        command.add_argument(
            "--allow-one-step",
            action="store_true",
            help="pass rounding steps that the activation's error bound explains",
        )
        if operator is SWIGLU:
            command.add_argument("--axis", choices=SIDES, help="compare this side only")
        for output in operator.outputs:
            command.add_argument(flag(output), default=output, metavar="NAME", help=f"the dump's name for {output}")
    parser.set_defaults(main=main, axis=None)


def read_like(ours: Array, output: str, dump: TensorFile, name: str, fmt: str | None) -> Array:
    """The dump's version of an output. It may be raw bytes, and may split or merge our dimensions."""
    code = dump.entries[name]["dtype"]
    proper = "F4" if fmt == "e2m1" and ours.dtype == np.uint8 else dtype_code(ours)
    setting = f" with --dst-type {fmt}" if fmt else ""
    if code not in (proper, "U8", "I8"):
        raise dump.error(f"{name} is {code}, but {output} must be {proper} or raw bytes{setting}")
    theirs = dump.read(name, flag(output))
    coarse, fine = sorted((set(np.cumprod(array.shape)) - {1} for array in (ours, theirs)), key=len)
    if theirs.size != ours.size or not coarse <= fine:
        problem = f"{name} has {list(theirs.shape)} bytes, but {output} must have {list(ours.shape)}{setting}"
        turned = theirs.size == ours.size and theirs.ndim == ours.ndim == 2 and len(theirs) % ours.shape[1] == 0
        raise dump.error(f"{problem} (is it transposed?)" if turned else problem)
    return theirs.view(ours.dtype).reshape(ours.shape)


def explain(
    inputs: Mapping[str, Array], options: Options, ours: Mapping[str, Array], theirs: Mapping[str, Array]
) -> Iterator[Finding]:
    left, right = np.split(inputs["x"], 2, axis=1)
    gate, up = (left, right) if options["activate_left"] else (right, left)
    for axis, (data, scales) in SIDES.items():
        if data in theirs:
            shape, ends = (gate.shape[0], gate.shape[1]), inputs.get("group_index")
            side = gq.MxTensor(ours[data], ours[scales], shape, options["dst_type"], axis, "paired", ends)
            yield explain_side(side, {name: theirs[name] for name in (data, scales)}, gate, up, options)


def suggest(
    operator: Operator, inputs: Mapping[str, Array], options: Options, theirs: Mapping[str, Array]
) -> Iterator[str]:
    """The changes of one option that would bring us to the dump."""

    def distance(change: Options) -> int | None:
        try:
            ours = operator.outputs_for(inputs, options | change)
        except ValueError:  # not every combination exists
            return None
        if any(ours[name].shape != array.shape for name, array in theirs.items()):
            return None
        return sum(differing_bytes(ours[name], array) for name, array in theirs.items())

    changes = [(one, value) for one in operator.options for value in one.alternatives if value != options[one.name]]
    present = distance({}) or 0
    with progress("trying other options", len(changes), "option") as bar:
        for option, value in changes:
            remaining = distance({option.name: value})
            bar.update()
            if remaining is not None and cures(remaining, present):
                outcome = f"differs in only {counted(remaining, 'byte')}" if remaining else "equals ours"
                yield f"with {option.spelled(value)}, the dump {outcome}"


def main(args: argparse.Namespace) -> int:
    operator, source, dump = args.operator, TensorFile(args.input), TensorFile(args.dump)
    recorded_names, recorded_options = operator.recorded(dump)
    dump_names = {output: getattr(args, output) for output in SIDES.get(args.axis, operator.outputs)}
    dtypes = [dump.entry(name, flag(output))["dtype"] for output, name in dump_names.items()]
    for output in operator.outputs:
        if output not in dump_names and getattr(args, output) != output:
            raise CommandError(f"{flag(output)} names a side that --axis {args.axis} leaves out")
    if operator is SWIGLU and dtypes[0] in FORMAT_OF_DTYPE:
        recorded_options.setdefault("dst_type", FORMAT_OF_DTYPE[dtypes[0]])
    options = operator.settle(args, recorded_options)

    names = operator.input_names(source, args, recorded_names)
    inputs = operator.read_inputs(source, names)
    ours = operator.apply(source, inputs, options)
    theirs = {
        output: read_like(ours[output], output, dump, name, options.get("dst_type"))
        for output, name in dump_names.items()
    }

    print(printable(f"{operator.name} of {', '.join(map(source.describe, names.values()))}"))
    print("with", *(option.spelled(options[option.name]) for option in operator.options))
    if operator is GEGLU:
        findings = [explain_int8(ours["y"], theirs["y"], inputs["x"], inputs["scale"], options)]
    else:
        findings = list(explain(inputs, options, ours, theirs))
    grade = max(finding.grade for finding in findings)
    passed = grade <= (WITHIN_BOUND if args.allow_one_step else EQUAL)
    advice = list(suggest(operator, inputs, options, theirs)) if grade == WRONG else []
    hint = " (--allow-one-step passes that)" if grade == WITHIN_BOUND and not passed else ""
    print(f"{'PASS' if passed else 'FAIL'}: the dump {VERDICTS[grade]}{hint}")
    for cause in advice or [cause for finding in findings for cause in finding.causes]:
        print(f"  {cause}")
    return int(not passed)
