"""Runs the rules over the pages, then applies the waivers."""

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cachectl.config import Config
from cachectl.edge.caches import sharing
from cachectl.edge.page import Page
from cachectl.edge.reply import Reply
from cachectl.edge.rule import edge_rules
from cachectl.findings import fix_lines
from cachectl.findings.assessment import Assessment, apply_waivers
from cachectl.findings.rule import SEVERITIES, Finding, Unchecked
from cachectl.keynames.urls import shown_url

_LEAKS = ("cookie-in-shared-cache", "leak-seen", "private-ignored", "vary-missing")


def judge_pages(pages: Sequence[Page], config: Config, today: datetime.date) -> Assessment:
    verdicts = [verdict for page in pages for verdict in _verdicts(page)]
    unchecked = tuple(each for each in verdicts if isinstance(each, Unchecked))
    waivers = [
        replace(waiver, url=waiver.url and shown_url(waiver.url))
        for waiver in config.waivers
        if waiver.rule in edge_rules()
    ]
    findings = [each for each in verdicts if isinstance(each, Finding)]
    standing, uses = apply_waivers(findings, waivers, {each.rule for each in unchecked}, today)
    leaking = {each.url for each in standing if each.rule in _LEAKS}
    leaking |= {page.url for page in pages if page.withheld}  # for all that is known
    standing = [
        _held_back(each) if each.url in leaking and each.rule not in _LEAKS else each
        for each in standing
    ]
    standing.sort(
        key=lambda each: (-SEVERITIES.index(each.severity), each.rule, each.advice, each.fix)
    )
    return Assessment(tuple(standing), unchecked, uses)


def _held_back(finding: Finding) -> Finding:
    """For a header that would undo the fix of a leak, or let one more cache share the page."""
    if finding.fix[0].startswith("#"):
        return finding
    return replace(finding, fix=fix_lines.undecided("Once the page is safe to share:", finding.fix))


def _verdicts(page: Page) -> Iterator[Finding | Unchecked]:
    for rule in edge_rules().values():
        if page.logins and not rule.guards:
            continue
        lack = page.failure or (None if rule.guards else page.not_the_page)
        for verdict in [Unchecked(lack)] if lack else rule.check(page):
            if isinstance(verdict, Unchecked):
                yield Unchecked(f"{page.url}: {verdict.reason}", rule.id)
            elif not rule.guards and _shares_more(page.reply, verdict.fix):
                yield replace(_held_back(verdict), rule=rule.id)
            else:
                yield replace(verdict, rule=rule.id)


def _shares_more(reply: Reply, fix: Sequence[str]) -> bool:
    before = sharing(reply)
    return any(cache not in before for cache in sharing(reply.after(fix)))
