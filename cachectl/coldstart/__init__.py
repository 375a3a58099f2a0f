"""Predicts the loads after a flush and in an outage, from observed traffic."""
