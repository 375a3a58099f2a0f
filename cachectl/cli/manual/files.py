"""Every generated file, by its path in a checkout."""

from cachectl.audit.explanation import rule_blocks
from cachectl.audit.rule import all_rules
from cachectl.cli.manual.completions import FILE_NAMES, script
from cachectl.cli.manual.pages import all_pages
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
        "<!-- Made from cachectl/audit/rules by `make generate`. -->",
        "What [`audit`](audit.md) reports. `cachectl explain RULE` prints the same, and the "
        "[config file](config.md) changes thresholds.",
    ]
    for rule in all_rules().values():
        parts += [f"## {rule.id}", *map(render_block, rule_blocks(rule))]
    return "\n\n".join(parts) + "\n"
