"""The one error that the command prints, and exits 1 for."""


class UsageError(Exception):
    """Its message names the file or field, and a fix."""
