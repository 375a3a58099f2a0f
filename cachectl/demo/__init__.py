"""A small shop, the faults of its cache, and the tour from those to a passing checklist."""
