"""The two ways in which a command ends badly."""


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
