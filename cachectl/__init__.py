"""Find, fix and prevent the ways a Redis cache hurts its Postgres."""

__version__ = "0.3.0"
RELEASE_DATE = "2027-01-01"
