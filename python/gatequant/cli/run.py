"""Run an operator from file to file."""

import argparse
from pathlib import Path

from gatequant.cli.files import TensorFile, dtype_code, replacing, write_tensors
from gatequant.cli.operators import add_operator_parsers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for operator, command in add_operator_parsers(parser):
        command.add_argument("output", type=Path, help=f"the file to write {', '.join(operator.outputs)} to")
    parser.set_defaults(main=main)


def main(args: argparse.Namespace) -> int:
    operator, source = args.operator, TensorFile(args.input)
    names = operator.input_names(source, args, recorded={})
    options = operator.defaults() | operator.chosen(args)
    with replacing(args.output, source.path) as file:
        inputs = operator.read_inputs(source, names)
        arrays = operator.apply(source, inputs, options)
        tensors = {name: (dtype_code(array), array) for name, array in arrays.items()}
        if options.get("dst_type") == "e2m1":  # safetensors has no name for E1M2, which stays U8
            tensors |= {name: ("F4", arrays[name]) for name in ("y1", "y2")}
        if (ends := inputs.get("group_index")) is not None:  # the column side cannot be decoded without it
            tensors["group_index"] = (dtype_code(ends), ends)
        write_tensors(file, tensors, operator.metadata(names, options))
    written = TensorFile(args.output)
    print(f"{args.output}: {', '.join(map(written.describe, tensors))}")
    return 0
