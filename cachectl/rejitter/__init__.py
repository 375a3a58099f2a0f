"""Spreads the deadlines of live keys: plan, apply with a journal, undo."""
