"""A rule of `edge`. Each is one file in `rules/`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from cachectl.edge import rules
from cachectl.edge.page import Page
from cachectl.edge.reply import Reply
from cachectl.findings.rule import Finding, RuleText, Severity, Verdicts, discover


@dataclass(frozen=True, kw_only=True)
class EdgeRule(RuleText):
    check: Callable[[Page], Verdicts]
    any_status: bool = False  # whether it also judges a redirect or an error


@cache
def edge_rules() -> dict[str, EdgeRule]:
    return discover(rules)


def finding(
    severity: Severity, page: Page, reply: Reply, what: str, advice: str, fix: Sequence[str]
) -> Finding:
    """`what` follows the URL, as in "sets a cookie"."""
    evidence = {
        "url": page.url,
        "status": reply.status,
        "directives": reply.directives,
        "vary": reply.vary,
        "fresh_seconds": reply.fresh_s,
    }
    return Finding(severity, f"{page.url} {what}.", evidence, advice, fix, url=page.url)


def private_headers(reply: Reply) -> list[str]:
    return [each.header({"private": None}, drop=("public", "s-maxage")) for each in reply.views()]
