"""Finds the application's own cache object."""

import importlib
import sys
from pathlib import Path

from cachectl.client import AsyncCache, Cache
from cachectl.errors import UsageError, did_you_mean


def import_app(spec: str) -> Cache | AsyncCache:
    """From `module:attribute`, searching the working folder first, as application servers do."""
    module_name, _, path = spec.partition(":")
    if not module_name or not path:
        raise UsageError(f"--app must be module:attribute, as in shop.cache:cache, not '{spec}'")
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = importlib.import_module(module_name.removesuffix(".py").replace("/", "."))
    except (Exception, SystemExit) as error:
        raise UsageError(
            f"--app: cannot import {module_name}: {type(error).__name__}: {error}"
        ) from None
    found: object = module
    for name in path.split("."):
        found = getattr(found, name, None)
    if not isinstance(found, Cache | AsyncCache):
        caches = [n for n, value in vars(module).items() if isinstance(value, Cache | AsyncCache)]
        what = "does not exist" if found is None else f"is a {type(found).__name__}"
        hint = did_you_mean(path, caches)
        raise UsageError(f"--app: {spec} {what}, and must be a Cache or an AsyncCache. {hint}")
    return found
