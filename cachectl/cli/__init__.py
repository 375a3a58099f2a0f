"""The command line: options in, a rendered result and an exit code out."""
