"""Run an operator from file to file."""

import argparse
from pathlib import Path

from gatequant.cli.console import CommandError, printable
from gatequant.cli.files import TensorFile, dtype_code, replacing, write_tensors
from gatequant.cli.operators import GEGLU, SWIGLU, add_operator_parsers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for operator, command in add_operator_parsers(parser):
        command.add_argument("output", type=Path, help=f"the file to write {', '.join(operator.outputs)} to")
        command.add_argument("--force", action="store_true", help="replace the output, whoever wrote it")
    parser.set_defaults(main=main)


def is_ours(path: Path) -> bool:
    try:
        file = TensorFile(path)
    except CommandError:
        return False
    outputs = {*GEGLU.outputs, *SWIGLU.outputs, "group_index"}
    return "gatequant.version" in file.metadata and file.entries.keys() <= outputs


def main(args: argparse.Namespace) -> int:
    operator, source = args.operator, TensorFile(args.input)
    names = operator.input_names(source, args, recorded={})
    options = operator.settle(args, recorded={})
    with replacing(args.output, source.path, args.force, is_ours) as file:
        inputs = operator.read_inputs(source, names)
        arrays = operator.apply(source, inputs, options)
        tensors = {name: (dtype_code(array), array) for name, array in arrays.items()}
        if options.get("dst_type") == "e2m1":  # safetensors has no name for E1M2, which stays U8
            tensors |= {name: ("F4", arrays[name]) for name in ("y1", "y2")}
        if (ends := inputs.get("group_index")) is not None:  # the column side cannot be decoded without it
            tensors["group_index"] = (dtype_code(ends), ends)
        write_tensors(file, tensors, operator.metadata(names, options))
    print(printable(f"{args.output}: {', '.join(map(TensorFile(args.output).describe, tensors))}"))
    return 0
