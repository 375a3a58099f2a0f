"""A rule of `edge`. Each is one file in `rules/`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from cachectl.edge import rules
from cachectl.edge.caches import OUTRANKING, SharedCache, outranking_in, sharing
from cachectl.edge.page import HeaderTrial, Page
from cachectl.edge.reply import Reply
from cachectl.findings.rule import Finding, RuleText, Severity, Verdicts, discover


@dataclass(frozen=True, kw_only=True)
class EdgeRule(RuleText):
    check: Callable[[Page], Verdicts]
    # Whether it is about who gets which copy. The others help a cache to share more, so they leave
    # out a redirect, an error and a user's own page.
    guards: bool = False


@cache
def edge_rules() -> dict[str, EdgeRule]:
    return discover(rules)


def finding(
    severity: Severity,
    page: Page,
    reply: Reply,
    what: str,
    advice: str,
    fix: Sequence[str],
    caches: Sequence[SharedCache] = (),
) -> Finding:
    """`what` follows the URL, as in "sets a cookie". `caches` are those that it is true of."""
    evidence = {
        "url": page.url,
        "status": reply.status,
        "directives": reply.directives,
        "vary": reply.vary,
        "fresh_seconds": reply.fresh_s,
        "caches": [cache.name for cache in caches],
    }
    return Finding(severity, f"{page.url} {what}.", evidence, advice, fix, url=page.url)


def listed(words: Iterable[str]) -> str:
    *most, last = words
    return f"{', '.join(most)} and {last}" if most else last


def named(caches: Sequence[SharedCache]) -> str:
    return listed(cache.name for cache in caches)


def private_headers(page: Page, *replies: Reply) -> list[str]:
    """They stop every cache. One in front may have removed its own header from what was seen."""
    present = [*outranking_in(*replies), *(cache.hides for cache in page.front)]
    outranking = [f"{name}: {value}" for name, value in OUTRANKING.items() if name in present]
    return ["Cache-Control: private, no-store", *outranking]


def own_page_headers(page: Page, trial: HeaderTrial) -> list[str]:
    """The Vary keeps the strangers' page from a user who is logged in."""
    replies = [*trial.replies, *trial.alone.values()]
    fix, public = private_headers(page, *replies), page.reply
    lacking = [name for name in trial.names if name not in public.vary]
    if lacking and sharing(public):
        fix.append(public.vary_header([*trial.replies[-1].vary, *lacking]))
    return fix
