"""Show the version, instruction set, threads and CUDA support, or what a file holds."""

import argparse
from pathlib import Path

import gatequant as gq
from gatequant.cli.console import counted, print_table
from gatequant.cli.files import TensorFile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, help="list this safetensors file's tensors and metadata")
    parser.set_defaults(main=main)


def main(args: argparse.Namespace) -> int:
    if args.file is None:
        print(f"version          {gq.__version__}")
        print(f"instruction set  {gq.cpu_isa()}")
        print(f"threads          {gq.default_workers()}")
        print(f"CUDA             {'built in' if gq.built_with_cuda() else 'not built in'}")
        return 0
    file = TensorFile(args.file)
    print(counted(len(file.entries), "tensor"))
    print_table([(name, entry["dtype"], entry["shape"]) for name, entry in sorted(file.entries.items())], 3)
    if file.metadata:
        print("metadata")
        print_table(list(file.metadata.items()), 2)
    return 0
