"""Key families and their kinds, statistics for each, and the expiry forecast."""
