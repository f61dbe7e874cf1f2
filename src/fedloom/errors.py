"""The two ways in which a command ends badly."""


class InputError(Exception):
    """A mistake in what the user gave. The message names its cause and its remedy."""


class RunError(Exception):
    """A run that could not go on. Its last checkpoint is intact."""
