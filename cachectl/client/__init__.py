"""A Redis cache for Python applications that protects the database behind it."""

from cachectl.client.async_cache import AsyncCache
from cachectl.client.cache import Cache
from cachectl.client.counters.handles import AsyncCounter, Counter
from cachectl.client.guard.bloom_guard import BloomGuard, GuardedId
from cachectl.client.keys.given import Key
from cachectl.client.values.codec import Codec, JsonCodec
from cachectl.client.values.pickles import PickleCodec
from cachectl.errors import (
    CacheError,
    CacheUsageError,
    EncodeError,
    InvalidationFailed,
    LoadFailed,
    LoadTimeout,
    RecursiveLoad,
    RedisUnavailable,
    SetupError,
)
from cachectl.protocol.reports import FamilyStats, Stats
from cachectl.protocol.settings import Settings

__all__ = [
    "AsyncCache",
    "AsyncCounter",
    "BloomGuard",
    "Cache",
    "CacheError",
    "CacheUsageError",
    "Codec",
    "Counter",
    "EncodeError",
    "FamilyStats",
    "GuardedId",
    "InvalidationFailed",
    "JsonCodec",
    "Key",
    "LoadFailed",
    "LoadTimeout",
    "PickleCodec",
    "RecursiveLoad",
    "RedisUnavailable",
    "Settings",
    "SetupError",
    "Stats",
]
