"""Puts the client library under the loads that break caches, and counts what reaches the origin."""
