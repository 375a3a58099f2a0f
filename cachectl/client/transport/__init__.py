"""Sends commands to a standalone, Sentinel or Cluster Redis, and turns every failure into a value.

redis-py supplies the connections. Its clients are not used: they retry for seconds, have no
breaker, and cannot pipeline scripts on a cluster.
"""
