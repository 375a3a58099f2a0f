"""Has the application fill the keys that cold-start saved."""
