"""From an entry of CACHES to the `Cache` behind it."""

import re
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from django.core.exceptions import ImproperlyConfigured

from cachectl.client import Cache, CacheUsageError, Settings
from cachectl.errors import UsageError, did_you_mean
from cachectl.protocol.address import URL_OPTIONS, parse_url

_FOR_THE_BACKEND = ("MAX_ENTRIES", "CULL_FREQUENCY", "IGNORE_EXCEPTIONS")
# Long enough to sit out a failover's pause, and short enough for a page to be served in an outage.
_TIMEOUT_S = 1.0

# Django makes a backend for each thread and each async request. They share one cache.
_CACHES: list[tuple[object, object, Cache]] = []


def cache_for(location: Any, options: Mapping[str, Any]) -> Cache:
    if isinstance(location, str):  # a Sentinel's URL has commas of its own
        location = re.split(r"[;,]\s*(?=[\w+]+://)", location)
    if isinstance(location, list | tuple):  # the others are replicas, which can lag
        location = location[0] if location else ""
    options = {name: value for name, value in options.items() if name not in _FOR_THE_BACKEND}
    while True:
        for known, known_options, cache in _CACHES:  # of two that were made at once, the first
            if (known, known_options) == (location, options):
                return cache
        try:
            _CACHES.append((location, options, _new_cache(location, options)))
        except UsageError as error:
            problem = error if isinstance(error, CacheUsageError) else f"{error}. {error.hint}"
            raise ImproperlyConfigured(f"In CACHES: {problem}") from None


def _new_cache(location: Any, options: Mapping[str, Any]) -> Cache:
    """Django's own backend hands its options to redis-py, and a URL has the same names for them."""
    settings = {name: value for name, value in options.items() if name not in URL_OPTIONS}
    for name in settings:
        if not hasattr(Settings, name):
            raise CacheUsageError(
                f"OPTIONS has '{name}', which is neither a setting nor an option of a Redis URL",
                did_you_mean(name, [*URL_OPTIONS, *Settings.__slots__]),
            )
    if callable(options.get("password")):
        options = dict(options)
        settings["password"] = options.pop("password")
    if not settings.get("enabled", True):
        raise CacheUsageError("this backend cannot be turned off", "Use Django's DummyCache.")
    if settings.get("compress_over"):
        raise CacheUsageError("this backend stores values as Django's own does, uncompressed")
    timeouts: dict[str, Any] = {"redis_timeout": _TIMEOUT_S}
    if isinstance(location, str):
        given = {name: _as_text(name, options[name]) for name in options if name in URL_OPTIONS}
        if given:
            location += ("&" if "?" in location else "?") + urlencode(given)
        if timeout_s := parse_url(location).timeout_s:
            timeouts = {"redis_timeout": timeout_s, "patient_timeout": timeout_s}
    else:
        settings = dict(options)
    # `set` tells no other process, so none may keep copies.
    settings = timeouts | settings | {"local_ttl": 0}
    return Cache(location, **settings)


def _as_text(name: str, value: Any) -> str:
    if name == "ssl_cert_reqs" and not isinstance(value, str):
        return ssl.VerifyMode(value or ssl.CERT_NONE).name
    if value is None:
        return ""
    return str(int(value)) if isinstance(value, ssl.TLSVersion) else str(value)
