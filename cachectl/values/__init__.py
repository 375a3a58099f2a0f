"""Reads what applications store: bytes in; the format, the plain data and any inner expiry out.

Nothing that a value names is imported or run, and size, depth and decompression are bounded.
"""

from cachectl.values.plain import UNREADABLE, Opaque, Record, Text, from_json
from cachectl.values.reader import Reading, read

__all__ = ["UNREADABLE", "Opaque", "Reading", "Record", "Text", "from_json", "read"]
