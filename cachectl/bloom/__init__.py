"""Bloom filters in plain Redis strings. The client library uses the modules that need no numpy."""
