"""One rule in each file, named after its id. None does any I/O."""
