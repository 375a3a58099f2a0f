"""The failures that end a command with a message, and those that the library raises."""

from collections.abc import Iterable
from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    GATE_FAILED = 1
    USAGE = 2
    UNFINISHED = 3
    INTERRUPTED = 130
    READER_LEFT = 141  # what a shell reports for a program that SIGPIPE ended


class CachectlError(Exception):
    """Says what failed; `hint` says what to do next."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint


class UsageError(CachectlError, ValueError):
    """The options, the config or a file that the user named are wrong."""


class NotReady(UsageError):
    """Several things must change first. Each of `steps` is a line."""

    def __init__(self, message: str, steps: Iterable[str]) -> None:
        super().__init__(message)
        self.steps = tuple(steps)


class CannotFinish(CachectlError):
    """A server or the machine would not let the work finish."""


class CacheError(CachectlError):
    """The base of the library's errors. A Redis fault is never among the errors of a read."""

    def __str__(self) -> str:
        # An application's traceback has no other place for the hint.
        return f"{self.args[0]}. {self.hint}" if self.hint else str(self.args[0])


class CacheUsageError(CacheError, UsageError):
    """A setting, an argument or a key template is wrong."""


class EncodeError(CacheUsageError, TypeError):
    """The loader's value cannot be stored, or would come back as something else."""


class NoKey(CacheUsageError):
    """This call has no key, though others of its function may. Its text holds no argument."""


class RecursiveLoad(CacheError, RuntimeError):
    """A loader asked for the key that it is loading."""


class LoadTimeout(CacheError, TimeoutError):
    """The caller's deadline passed before there was a value."""


class LoadFailed(CacheError):
    """The loader that this caller waited for raised in another process, or was cancelled."""


class SetupError(CacheError):
    """From `check`: a password, a certificate, an ACL or the address is wrong."""


class RedisUnavailable(CacheError):
    """From `check`: Redis did not answer, or cannot take writes now."""


class InvalidationFailed(CacheError):
    """Redis did not confirm an eviction, so other processes may still read the old value."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A hint naming the nearest of `choices`, or the first few when none is near."""
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.5)
    if near:
        return f"Did you mean '{by_lower[near[0]]}'?"
    listed = sorted(by_lower.values())
    more = ", ..." if len(listed) > 12 else "."
    return f"Choose from: {', '.join(listed[:12])}{more}" if listed else ""
