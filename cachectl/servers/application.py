"""Finds an object in the user's own code, and limits the time of a call to it."""

import contextlib
import importlib
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cachectl.errors import UsageError, did_you_mean


class TooSlow(BaseException):
    """So that the function's own handlers let it pass."""


@contextlib.contextmanager
def alarm(seconds: float) -> Iterator[None]:
    """In this thread, since the application's connections may belong to it."""

    def ring(*_: object) -> None:
        raise TooSlow

    previous = signal.signal(signal.SIGALRM, ring)
    earlier = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        signal.setitimer(signal.ITIMER_REAL, *earlier)


def import_cached(spec: str) -> Any:
    from cachectl.client.decorator import Recipe

    def is_cached(found: object) -> bool:
        return isinstance(getattr(found, "cachectl_recipe", None), Recipe)

    return import_attribute(spec, "a function with @cache.cached", is_cached)


def import_attribute(spec: str, wanted: str, fits: Callable[[object], bool]) -> Any:
    """From `module:attribute`, searching the working folder first, as application servers do."""
    module_name, _, path = spec.partition(":")
    if not module_name or not path:
        raise UsageError(f"--app must be module:attribute, as in shop.cache:cache, not '{spec}'")
    sys.path.insert(0, str(Path.cwd()))
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for the report
            module = importlib.import_module(module_name.removesuffix(".py").replace("/", "."))
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"--app: cannot import {module_name}: {type(error).__name__}: {error}"
        ) from None
    found: object = module
    for name in path.split("."):
        found = getattr(found, name, None)
    if not fits(found):
        what = "does not exist" if found is None else f"is a {type(found).__name__}"
        hint = did_you_mean(path, [name for name, value in vars(module).items() if fits(value)])
        raise UsageError(f"--app: {spec} {what}, and must be {wanted}. {hint}")
    return found
