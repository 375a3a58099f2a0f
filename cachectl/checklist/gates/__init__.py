"""One file a gate. Each defines `GATE`."""
