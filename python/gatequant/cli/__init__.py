"""The `gatequant` command. docs/command-line.md is its manual."""

import argparse
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import gatequant as gq
from gatequant.cli import bench, compare, convert, info, report, run
from gatequant.cli.console import CommandError, Stopped, printable

FAILED = 2  # as with cmp and diff, 1 means "they differ"
STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)  # or --scale would pass for --scale-alg

    def error(self, message: str) -> NoReturn:
        self.exit(FAILED, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def execute(argv: Sequence[str] | None) -> int:
    """Runs a command line and returns its exit status."""
    parser = Parser(prog="gatequant", description="Fused gated activation and quantization, on safetensors files.")
    parser.add_argument("--version", action="version", version=f"gatequant {gq.__version__}")
    commands = parser.add_subparsers(required=True)
    for module in (info, convert, run, compare, report, bench):
        name = module.__name__.rpartition(".")[2]
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    try:
        gq.cpu_isa()  # refuses a bad GATEQUANT_ISA before any work
        status: int = args.main(args)
        print(end="", flush=True)
    except (CommandError, MemoryError, OSError, TypeError, ValueError) as error:  # the library raises the last two
        cause = f"out of memory: {error}" if isinstance(error, MemoryError) else error
        print("gatequant:", printable(cause), file=sys.stderr)
        return FAILED
    return status


def stop(number: int, _frame: object) -> NoReturn:
    for other in STOPPING_SIGNALS:  # a second Ctrl-C must not interrupt the clearing up
        signal.signal(other, signal.SIG_IGN)
    raise Stopped(number)


def main() -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # a closed pipe ends the command quietly, as it does `cat`
    for number in STOPPING_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)
    try:
        return execute(None)
    except Stopped as stopped:
        # Dying of the signal itself tells a calling shell script to stop too.
        signal.signal(stopped.args[0], signal.SIG_DFL)
        signal.raise_signal(stopped.args[0])
        return FAILED
