from cachectl.edge.caches import sharing
from cachectl.edge.page import Page
from cachectl.edge.rule import EdgeRule, finding, listed, named, private_headers
from cachectl.findings import fix_lines
from cachectl.findings.rule import Verdicts

# Few visitors send the same value of these.
_WIDE = ("*", "user-agent", "referer", "x-forwarded-for", "x-real-ip", "x-request-id")


def check(page: Page) -> Verdicts:
    reply, trial = page.reply, page.trial
    if page.varies_by_logins:
        yield from _by_a_login(page)
        return
    needed = trial.names if trial and trial.effect == "differs" else ()
    wide = [name for name in reply.vary if name in _WIDE and name not in needed]
    if not wide or reply.why_not_stored or not (reply.lifetime[0] or reply.has_validator):
        return
    which = listed(name.title() for name in wide)
    hits = "no request matches a copy" if "*" in wide else "few visitors can share a copy"
    differing = "the request" if "*" in wide else f"their {which}"
    question = f"Do all visitors get the same page, whatever {differing}? If so:"
    yield finding(
        "warning",
        page,
        reply,
        f"varies by {which}, so {hits}",
        "Name only the headers that change the page.",
        fix_lines.undecided(question, [reply.vary_header(needed, drop=wide)]),
    )


def _by_a_login(page: Page) -> Verdicts:
    """That Vary may be all that keeps users apart, so no fix takes it away."""
    reply, logins = page.reply, page.varies_by_logins
    if caches := sharing(reply, *logins):
        which = listed(name.title() for name in logins)
        what = (
            f"varies by {which}, but {named(caches)} would ignore that, and give one user's page "
            "to anyone"
        )
        advice = (
            "Other caches keep a copy for each user. To test for a leak, give a working login in "
            "--header."
        )
        fix = fix_lines.undecided(
            "Does the page differ by user? If so:", private_headers(page, reply)
        )
        yield finding("warning", page, reply, what, advice, fix, caches)


RULE = EdgeRule(
    id="vary-too-wide",
    severity="warning",
    what="Vary is *, or names a header that nearly every visitor sends differently.",
    why="A cache keeps a copy for each value of User-Agent or Cookie, so it seldom has the right "
    "one. Cloudflare and CloudFront ignore Vary, and keep one copy for all. A header is not "
    "reported if a test with --header shows that it changes the page.",
    fix="Take the header out of Vary, or have the cache reduce it to a few values first. Leave "
    "Cookie and Authorization in, and mark a user's own page private.",
    check=check,
)
