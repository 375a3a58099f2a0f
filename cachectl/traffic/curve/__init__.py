"""The hit rate that a server would have with more or less memory. See docs/size.md."""
