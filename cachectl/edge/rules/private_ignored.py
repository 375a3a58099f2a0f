from cachectl.edge.caches import ignoring_private, outranking_in
from cachectl.edge.page import Page
from cachectl.edge.rule import EdgeRule, finding, listed, named, private_headers
from cachectl.findings.rule import Severity, Verdicts


def check(page: Page) -> Verdicts:
    reply = page.reply
    if page.logins and page.would_leak():  # vary-missing or leak-seen has it
        return
    if not (caches := ignoring_private(reply)):
        return
    # no-store beside a header for the CDN is a known way to cache there and not in browsers.
    word = "private" if reply.by("Cache-Control").says("private") else "no-store"
    severity: Severity = "critical" if word == "private" and not page.trial else "warning"
    what = f"says {word}, but {named(caches)} would give it to anyone"
    if others := outranking_in(reply):
        what += f", because of {listed(others)}"
    advice = "Unless the page is meant for everyone, send:"
    yield finding(severity, page, reply, what, advice, private_headers(page, reply), caches)


RULE = EdgeRule(
    id="private-ignored",
    severity="critical",
    what="A response says private or no-store, and has another header that makes some cache share "
    "it.",
    why="Surrogate-Control, X-Accel-Expires and CDN-Cache-Control outrank Cache-Control in the "
    "caches that know them. The finding is critical if the page says private and you gave no "
    "--header. With --header, cachectl can test whether the page differs by user.",
    fix="Leave those headers off a private page, or have each forbid a copy too.",
    check=check,
    guards=True,
)
