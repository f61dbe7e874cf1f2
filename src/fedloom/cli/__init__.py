"""The command line. Exit status is 0 for success, 2 for bad input and 1 for a failed run."""

import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from fedloom.cli.commands import app
from fedloom.errors import InputError, RunError
from fedloom.report.text import printable


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Labels and names may hold any character, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(arguments, prog_name="fedloom")
    except InputError as error:
        _fail(error, 2)
    except RunError as error:
        _fail(error, 1)
    except SystemExit as stop:
        # Typer turns Ctrl-C into this status.
        if stop.code != 130:
            raise
        _fail("Interrupted. Run the same command again to resume from the last checkpoint.", 1)


def _fail(message: object, status: int) -> NoReturn:
    print(f"fedloom: {printable(str(message))}", file=sys.stderr)
    sys.exit(status)
