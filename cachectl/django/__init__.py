"""A cache backend for Django, and evictions that follow its transactions. See docs/django.md."""

from cachectl.django.backend import CacheBackend
from cachectl.django.transactions import invalidate_on_commit

__all__ = ["CacheBackend", "invalidate_on_commit"]
