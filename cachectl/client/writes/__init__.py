"""Evictions, and the marks that guard a write."""
