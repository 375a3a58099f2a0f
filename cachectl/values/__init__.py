from cachectl.values.parsing import Layer
from cachectl.values.plain import UNREADABLE, Members, Opaque, Record, Text, from_json
from cachectl.values.reader import Reading, envelope, read

__all__ = [
    "UNREADABLE",
    "Layer",
    "Members",
    "Opaque",
    "Reading",
    "Record",
    "Text",
    "envelope",
    "from_json",
    "read",
]
