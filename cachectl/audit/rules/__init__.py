"""One file a rule. Each defines `RULE`, and is found without being listed anywhere."""
