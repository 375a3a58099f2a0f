"""One module a command. Each imports its machinery only when it runs, to keep --help fast."""
