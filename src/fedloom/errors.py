"""The two ways in which a command ends badly."""

from importlib.util import find_spec


class InputError(Exception):
    """A mistake in what the user gave. The message names its cause and its remedy."""


class RunError(Exception):
    """A run that could not go on. Its last checkpoint is intact."""


class Diverged(RunError):
    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause} Any earlier checkpoint is kept. Try a lower train.lr, with --restart."


def lacks_extra(subject: str, extra: str) -> InputError:
    """The remedy names the extra's packages, which holds however fedloom itself was installed."""
    from importlib.metadata import requires

    lines = (line.replace('"', "'").partition(";") for line in requires("fedloom") or ())
    wanted = " ".join(f'"{name.strip()}"' for name, _, when in lines if f"'{extra}'" in when)
    return InputError(f"{subject} needs the extra '{extra}'. Install it with: pip install {wanted}")


def require_extra(subject: str, extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise lacks_extra(subject, extra)
