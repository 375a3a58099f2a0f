"""Measures how much of a cache is wrong, by comparing entries with their source."""
