"""Entries in Redis, their copies in the process, and the notices that keep those true."""
