"""The runner's one exception."""


class UsageError(ValueError):
    """The command names something that can't be run."""
