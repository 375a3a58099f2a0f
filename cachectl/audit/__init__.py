"""Collects a snapshot of a server, and judges it with rules."""
