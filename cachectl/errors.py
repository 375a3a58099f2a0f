"""The failures that end a command with a message and no traceback."""

from collections.abc import Iterable


class CachectlError(Exception):
    """Says what failed; `hint` says what to do next."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint


class UsageError(CachectlError, ValueError):
    """The options, the config or a file that the user named are wrong."""


class CannotFinish(CachectlError):
    """A server or the machine would not let the work finish."""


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
