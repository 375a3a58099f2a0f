"""Key names: templates, an id's one spelling, globs, shapes and masking."""
