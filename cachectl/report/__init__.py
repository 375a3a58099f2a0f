"""A small document model, and one renderer a format."""
