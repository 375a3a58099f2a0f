"""Man pages, completions and the rules page, made from the command tree and the rules."""
