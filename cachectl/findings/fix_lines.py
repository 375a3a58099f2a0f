"""The lines of a fix. Each is safe to paste: a step that needs a decision is a comment."""

import textwrap
from collections.abc import Iterable, Sequence

from cachectl.text import printable

_COMMENT_COLUMNS = 74  # 80, beside a report's indent
_MOST_ENTRIES = 4


class Setting(str):
    """A fix that is a line of configuration, and no command."""


def comment(text: str) -> list[str]:
    """Keep quotes, brackets and semicolons out of it: zsh has no comments at its prompt."""
    return [f"# {line}" for line in textwrap.wrap(text, _COMMENT_COLUMNS)]


def undecided(question: str, steps: Iterable[str]) -> list[str]:
    """Steps that wait for the answer to a question."""
    waiting = (type(step)(f"#   {printable(step).removeprefix('# ')}") for step in steps)
    return [*comment(question), *waiting]


def code(line: str) -> list[str]:
    """Python for the application, which a shell must not try to run."""
    return undecided("In the application:", [line])


def merged(fixes: Iterable[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(step for fix in fixes for step in fix))


def lines_of(fix: Sequence[str]) -> list[str]:
    """An entry for the config file is one step, of several lines."""
    return [line for step in fix for line in step.split("\n")]


def shown(fix: Sequence[str], everything: bool) -> list[str]:
    """Its lines, with only the first of many entries for the config file."""
    entries = [step for step in fix if "\n" in step]
    if everything or len(entries) <= _MOST_ENTRIES + 1:
        return lines_of(fix)
    rest = set(entries[_MOST_ENTRIES:])
    more = comment(f"And {len(rest)} more, which cachectl audit --all lists.")
    return lines_of([*(step for step in fix if step not in rest), *more])
