"""The settings that keep Ray, Flower and Gloo from contacting anything outside this machine."""

import os
import pwd
import sys
from pathlib import Path

VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray can send one report even after opting out, so the report needs somewhere harmless to go.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    # Otherwise Ray finds its address with a socket toward a public one. This works on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}

# Without this file in HOME, Ray queries cloud metadata addresses, even with statistics off.
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
BOOTSTRAP_TEXT = "provider:\n  type: local\n"


def prepare(home: Path) -> dict[str, str]:
    """Make the scratch folder `home` fit to be HOME, and return the variables to set."""
    (home / BOOTSTRAP_FILE).write_text(BOOTSTRAP_TEXT)
    return {**VARIABLES, "HOME": str(home)}


def require() -> None:
    """Exit with status 2 unless this process has every setting."""
    missing = [
        f"{name}={value}" for name, value in VARIABLES.items() if os.environ.get(name) != value
    ]
    if not _home_is_prepared():
        missing.append(f"a scratch HOME whose {BOOTSTRAP_FILE} holds {BOOTSTRAP_TEXT!r}")
    if missing:
        print(
            "Refusing to start without the settings that keep the run on this machine:",
            *(f"  {setting}" for setting in missing),
            "Run benchmarks/speed.py, which applies them.",
            sep="\n",
            file=sys.stderr,
        )
        raise SystemExit(2)


def _home_is_prepared() -> bool:
    home = Path.home().resolve()
    try:
        if home == Path(pwd.getpwuid(os.getuid()).pw_dir).resolve():
            return False
    except KeyError:
        pass  # A container's user may have no account, and so no real home.
    bootstrap = home / BOOTSTRAP_FILE
    return bootstrap.is_file() and bootstrap.read_text() == BOOTSTRAP_TEXT
