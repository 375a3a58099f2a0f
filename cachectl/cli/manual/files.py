"""Every generated file, by its path in a checkout."""

from cachectl.cli.manual.completions import FILE_NAMES, script
from cachectl.cli.manual.pages import all_pages
from cachectl.cli.rules import every_rule
from cachectl.findings.explanation import rule_blocks
from cachectl.report.markdown import render_block


def generated_files() -> dict[str, str]:
    return {
        **{f"man/man{name[-1]}/{name}": text for name, text in all_pages().items()},
        **{f"completions/{name}": script(shell) for shell, name in FILE_NAMES.items()},
        "docs/rules.md": _rules_page(),
    }


def _rules_page() -> str:
    parts = [
        "# Rules",
        "<!-- Made from the rules' files by `make generate`. -->",
        "What [`audit`](audit.md) reports, and in the last eight rules, [`edge`](edge.md). "
        "`cachectl explain RULE` prints the same, and the "
        "[config file](config.md) changes thresholds.",
    ]
    for rule in every_rule().values():
        parts += [f"## {rule.id}", *map(render_block, rule_blocks(rule))]
    return "\n\n".join(parts) + "\n"
