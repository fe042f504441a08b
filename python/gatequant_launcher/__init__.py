"""Starts the `gatequant` command. It lies outside the package so that it runs before the package's imports."""

import signal
import sys


def main() -> int:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback from a Ctrl-C during the imports
    # gatequant imports torch where it is installed, which takes seconds. The command never uses it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from gatequant import cli

    return cli.main()
