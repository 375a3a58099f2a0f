"""A read, from the call to its value."""
