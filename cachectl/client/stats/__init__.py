"""The statistics of one process, or of all, for Prometheus."""
