"""Postgres's write-ahead log as a source of changes: logical replication with pgoutput."""
