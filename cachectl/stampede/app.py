"""Finds the application's own cache object."""

from cachectl.client import AsyncCache, Cache
from cachectl.servers.application import import_attribute


def import_app(spec: str) -> Cache | AsyncCache:
    found: Cache | AsyncCache = import_attribute(
        spec, "a Cache or an AsyncCache", lambda each: isinstance(each, Cache | AsyncCache)
    )
    return found
