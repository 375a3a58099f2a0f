"""Connections to Redis and Postgres: topologies, scanning and throttling."""
