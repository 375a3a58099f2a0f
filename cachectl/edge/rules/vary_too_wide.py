from cachectl.edge.page import Page
from cachectl.edge.rule import EdgeRule, finding
from cachectl.findings import fix_lines
from cachectl.findings.rule import Verdicts

# Few visitors send the same value of these.
_WIDE = ("*", "user-agent", "cookie", "referer", "x-forwarded-for", "x-real-ip", "x-request-id")


def check(page: Page) -> Verdicts:
    reply, trial = page.reply, page.trial
    needed = trial.names if trial and trial.effect == "differs" else ()
    wide = [name for name in reply.vary if name in _WIDE and name not in needed]
    if not wide or reply.why_not_stored or not (reply.lifetime[0] or reply.has_validator):
        return
    which = " and ".join(name.title() for name in wide)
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


RULE = EdgeRule(
    id="vary-too-wide",
    severity="warning",
    what="Vary is *, or names a header that nearly every visitor sends differently.",
    why="A cache keeps a copy for each value of User-Agent or Cookie, so it seldom has the right "
    "one. A header that --header shows to change the page is not reported.",
    fix="Take the header out of Vary, or have the cache reduce it to a few values first.",
    check=check,
)
