"""The error that a person can fix."""


class UsageError(Exception):
    """A wrong setting, flag or file. The message is one line that names the place and the fix."""
