"""A Redis cache for Python applications that protects the database behind it."""

from cachectl.client.async_cache import AsyncCache
from cachectl.client.cache import Cache
from cachectl.client.codec import Codec, JsonCodec
from cachectl.client.errors import (
    CacheError,
    CacheUsageError,
    EncodeError,
    InvalidationFailed,
    LoadFailed,
    LoadTimeout,
    RecursiveLoad,
)
from cachectl.client.guard import BloomGuard, GuardedId
from cachectl.client.settings import Settings
from cachectl.client.telemetry import FamilyStats, Stats

__all__ = [
    "AsyncCache",
    "BloomGuard",
    "Cache",
    "CacheError",
    "CacheUsageError",
    "Codec",
    "EncodeError",
    "FamilyStats",
    "GuardedId",
    "InvalidationFailed",
    "JsonCodec",
    "LoadFailed",
    "LoadTimeout",
    "RecursiveLoad",
    "Settings",
    "Stats",
]
