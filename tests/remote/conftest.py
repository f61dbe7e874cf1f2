"""Ray and Flower start only with the settings that keep them on this machine."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
from processes import Processes

sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[2] / "benchmarks")]


@pytest.fixture(scope="module")
def processes():
    from peers import offline

    # Ray's socket paths may have only 107 bytes, so the folder's name is short.
    with tempfile.TemporaryDirectory(prefix="fl", ignore_cleanup_errors=True) as folder:
        settings = offline.prepare(Path(folder)) | {"RAY_TMPDIR": folder}
        # Flower starts its other programs by name.
        settings["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        started = Processes(Path(folder), os.environ | settings)
        yield started
        started.close()
