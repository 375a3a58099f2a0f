"""Rewrites the generated files of a checkout. Run it from the root, as `make generate` does."""

from pathlib import Path

from cachectl.cli.manual.files import generated_files

for name, text in generated_files().items():
    Path(name).write_text(text, encoding="utf-8")
