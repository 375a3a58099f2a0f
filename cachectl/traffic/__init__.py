"""Observes reads and misses, and gives hit rates by key family."""
