"""A small shop that passes the whole checklist. The demo runs it."""
