"""How a command ends."""

from enum import IntEnum


class ExitStatus(IntEnum):
    """The exit statuses of every command."""

    HOLDS = 0
    FAILS = 1
    BAD_USAGE = 2
    INCONCLUSIVE = 3
    INTERRUPTED = 130


class UsageError(Exception):
    """A bad argument, variable or environment. The CLI prints it as one line and exits 2."""
