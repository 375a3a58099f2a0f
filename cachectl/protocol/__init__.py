"""What the commands and the library must agree on. Nothing here talks to a server."""
