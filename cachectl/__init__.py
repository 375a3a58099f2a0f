"""Find, fix and prevent the ways a Redis cache hurts its Postgres."""

__version__ = "0.1.0"
RELEASE_DATE = "2026-12-31"
