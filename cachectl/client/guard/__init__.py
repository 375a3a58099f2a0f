"""Turns away ids that a Bloom filter lacks."""
