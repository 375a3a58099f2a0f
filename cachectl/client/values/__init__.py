"""From a value to an entry's bytes, and back."""
