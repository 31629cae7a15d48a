"""The implementation of the commands that process files: replay, parse and score."""


class UsageError(Exception):
    """Invalid arguments. The command line prints the message with its usage, and exits with 2."""
