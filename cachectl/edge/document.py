"""The pages and their findings, as a document and as JSON data."""

from collections.abc import Sequence

from cachectl.edge.caches import CACHES, RFC, KeptCopy, SharedCache
from cachectl.edge.page import Page, mostly_unseen
from cachectl.edge.rule import named
from cachectl.findings.assessment import Assessment
from cachectl.findings.data import assessment_data
from cachectl.findings.document import (
    finding_blocks,
    unchecked_blocks,
    verdict_block,
    waiver_blocks,
)
from cachectl.report.model import Block, Document, Facts, Heading, Paragraph
from cachectl.units import format_duration, plural


def edge_data(pages: Sequence[Page], assessment: Assessment) -> dict[str, object]:
    return {"command": "edge", **assessment_data(assessment), "urls": list(map(_page_data, pages))}


def _page_data(page: Page) -> dict[str, object]:
    reply, said = None if page.failure else page.reply, page.from_a_cache
    return {
        "url": page.url,
        "error": page.failure,
        "status": reply and reply.status,
        "redirect": page.redirect,
        "cacheable": reply and reply.is_cacheable,
        "fresh_seconds": reply and reply.fresh_s,
        "fresh_from": reply and reply.lifetime[1],
        "age_seconds": reply and reply.parsed.get("age"),
        "vary": reply and reply.vary,
        "from_cache": said and said[0],
        "from_cache_header": said and said[1],
        "front": [cache.name for cache in page.front] if reply else [],
        "caches": [_cache_data(page, cache) for cache in CACHES] if reply else [],
        "headers_withheld": page.withheld,
        "leak_seen": page.trial and (page.leaked or page.trial.cookie_came_back),
    }


def _cache_data(page: Page, cache: SharedCache) -> dict[str, object]:
    copy = cache.copy_of(page.reply)
    return {
        "name": cache.name,
        "stores": copy is not None,
        "seconds": copy and copy.seconds,
        "seconds_from": copy and copy.source,
        "would_leak": cache in page.would_leak() if page.logins else None,
    }


def _headline(pages: Sequence[Page], assessment: Assessment) -> Paragraph:
    verdict = verdict_block(assessment)
    if not (lead := mostly_unseen(pages)):
        return verdict
    text = f"{lead}. In what came back: {verdict.text[0].lower()}{verdict.text[1:]}"
    return Paragraph(text, "critical" if assessment.reaches("critical") else "warning")


def edge_document(pages: Sequence[Page], assessment: Assessment, *, everything: bool) -> Document:
    blocks: list[Block] = [
        _headline(pages, assessment),
        *finding_blocks(assessment, everything),
        *waiver_blocks(assessment),
    ]
    for page in pages:
        blocks += [Heading(page.url), Facts(_facts(page))]
    if not any(page.trial or page.withheld or page.failure for page in pages):
        hint = "To see whether a page differs for a user who is logged in, add --header."
        blocks.append(Paragraph(hint, "quiet"))
    blocks += unchecked_blocks(assessment)
    return Document(f"HTTP caching of {plural(len(pages), 'URL')}", blocks)


def risk_document(pages: Sequence[Page]) -> Document:
    """What the user is asked to agree to."""
    warning = (
        "A request with your headers could leave your own page in the cache, where visitors would "
        "get it until it expires or is purged. Agree only for a test user."
    )
    reasons = [(page.url, page.withheld) for page in pages if page.withheld]
    return Document("Your headers were not sent", [Facts(reasons), Paragraph(warning, "warning")])


def _facts(page: Page) -> list[tuple[str, str]]:
    if page.failure:
        return [("Failed", page.failure)]
    reply = page.reply
    facts = [("Status", f"{reply.status}{f', to {page.redirect}' if page.redirect else ''}")]
    facts.append(("By the RFC", _treatment(page)))
    alike: dict[str, list[SharedCache]] = {}
    for cache in CACHES:
        if cache is not RFC:
            alike.setdefault(_use(cache.copy_of(reply)), []).append(cache)
    facts += [("By default", f"{named(caches)}: {use}") for use, caches in alike.items()]
    facts += [("In front", f"{cache.name}, which {cache.habit}") for cache in page.front]
    facts += [("With your headers", _with_headers(page))] if page.trial else []
    facts += [("Varies by", ", ".join(reply.vary))] if reply.vary else []
    if said := page.from_a_cache:
        return [*facts, ("Served by a cache", f"{'yes' if said[0] else 'no'}, says {said[1]}")]
    return [*facts, ("Served by a cache", "not known: no header says")]


def _use(copy: KeptCopy | None) -> str:
    if copy is None:
        return "no copy"
    if not copy.seconds:
        return "a copy, confirmed with the origin each time"
    return f"a copy for up to {format_duration(copy.seconds)} ({copy.source})"


def _with_headers(page: Page) -> str:
    if page.leaked:
        return "a user's own page, which a stranger then got"
    if not page.logins:
        return "no sign of a user's own page"
    caches = page.would_leak()
    return f"a user's own page, which {named(caches) if caches else 'no cache'} would share"


def _treatment(page: Page) -> str:
    reply = page.reply
    if not reply.is_cacheable:
        why = "it varies by *" if "*" in reply.vary else "it has no lifetime and no validator"
        return f"cannot use a copy: {reply.why_not_stored or why}"
    source = reply.lifetime[1].replace("guess", "guessed from Last-Modified")
    kept = f"may serve a copy for {format_duration(reply.fresh_s)} ({source})"
    parts = [
        kept
        if reply.fresh_s
        else "may keep a copy, but must ask the origin whether it is still current"
    ]
    for name, when in (("stale-while-revalidate", "refreshes"), ("stale-if-error", "gets errors")):
        if seconds := reply.stale_s.get(name):
            parts.append(f"{format_duration(seconds)} more while it {when}")
    return "; ".join(parts)
