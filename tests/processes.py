"""Commands that tests leave running."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil


def eventually(condition, seconds=240):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.1)
    return result


class Command(subprocess.Popen):
    def __init__(self, arguments, log, **options):
        self.log = log
        with log.open("wb") as output:
            super().__init__(
                arguments, stdout=output, stderr=output, start_new_session=True, **options
            )

    @property
    def text(self):
        return self.log.read_text(errors="replace")

    def says(self, words):
        eventually(lambda: words in self.text or self.poll() is not None)
        assert words in self.text

    def succeeds(self):
        assert self.wait(600) == 0, self.text
        return self

    def family(self):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    def crash(self):
        """As when the power fails."""
        family = self.family() if self.poll() is None else []
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        self.wait()


class Processes:
    def __init__(self, folder, environment):
        self.folder, self.environment, self._started = folder, environment, []

    def python(self, *arguments, within=()):
        """``within`` is a command that runs another, as in a network namespace."""
        log = self.folder / f"{len(self._started)}.log"
        command = [*within, sys.executable, *map(str, arguments)]
        self._started.append(Command(command, log, env=self.environment, cwd=self.folder))
        return self._started[-1]

    def script(self, name, *arguments, within=()):
        """One that a package has installed."""
        return self.python(Path(sys.executable).with_name(name), *arguments, within=within)

    def fedloom(self, *arguments, within=()):
        return self.python("-m", "fedloom", *arguments, within=within)

    def close(self):
        for command in self._started:
            command.crash()
