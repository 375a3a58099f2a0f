"""The gates' ids, in order. Light, because the config file and completion need them."""

GATE_IDS = (
    "explicit-ttl",
    "ttl-jitter",
    "stampede-protection",
    "penetration-defense",
    "evict-on-write",
    "outbox-invalidation",
    "tier-coherence",
    "graceful-failure",
    "eviction-policy",
    "keyspace-telemetry",
    "memory-sizing",
    "bounded-connections",
)
