"""Puts the user's own HTTP service under the same loads, and counts what reaches its database."""
