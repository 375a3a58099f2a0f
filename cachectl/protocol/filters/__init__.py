"""A Bloom filter's layout, its hashes, and the commands that use it."""
