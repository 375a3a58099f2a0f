"""Protects the servers from an observer that freezes or is killed."""
