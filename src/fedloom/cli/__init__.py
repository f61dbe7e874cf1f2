"""The command line. Exit status is 0 for success, 2 for bad input and 1 for a failed run."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from fedloom.cli.deployment import app
from fedloom.errors import InputError, RunError
from fedloom.report.text import printable


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Labels and names may hold any character, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8")
    log, handler = logging.getLogger("fedloom"), _Warnings()
    log.addHandler(handler)
    try:
        try:
            app(arguments, prog_name="fedloom")
        finally:
            log.removeHandler(handler)
            # Output that does not fit on the disk must fail here, while it can still be explained.
            sys.stdout.flush()
    except OSError as error:
        if error.errno is None:
            raise
        _drop_unwritten_output()
        _fail(f"The command stopped: {error}. Remove the cause, and run it again.", 1)
    except InputError as error:
        _fail(error, 2)
    except RunError as error:
        _fail(error, 1)
    except SystemExit as stop:
        # Typer turns Ctrl-C into this status.
        if stop.code != 130:
            raise
        _fail("Interrupted. Run the same command again to resume from the last checkpoint.", 1)


def _drop_unwritten_output() -> None:
    """Otherwise Python tries to write it once more as it exits, and reports that too."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _fail(message: object, status: int) -> NoReturn:
    print(f"fedloom: {printable(str(message))}", file=sys.stderr)
    sys.exit(status)
