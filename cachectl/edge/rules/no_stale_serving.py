from cachectl.edge.page import Page
from cachectl.edge.reply import SECONDS
from cachectl.edge.rule import EdgeRule, finding
from cachectl.findings.rule import Verdicts

# With these, the page has said what it wants. s-maxage forbids a stale copy: RFC 9111, 5.2.2.10.
_DECIDED = ("immutable", "must-revalidate", "proxy-revalidate", "s-maxage", *SECONDS[2:])
_LONGEST_REFRESH_S, _LONGEST_OUTAGE_S = 60, 3600


def check(page: Page) -> Verdicts:
    reply = page.reply
    if page.varies_by_logins:
        return
    if reply.fresh_s and reply.has_lifetime and not reply.directives.keys() & _DECIDED:
        stale = {
            "stale-while-revalidate": min(reply.fresh_s, _LONGEST_REFRESH_S),
            "stale-if-error": min(10 * reply.fresh_s, _LONGEST_OUTAGE_S),
        }
        yield finding(
            "info",
            page,
            reply,
            "has neither stale-while-revalidate nor stale-if-error",
            "When the cached copy expires, visitors wait for the origin and see its errors. This "
            "header lets a cache serve the old copy meanwhile:",
            [reply.header(stale)],
        )


RULE = EdgeRule(
    id="no-stale-serving",
    severity="info",
    what="A page with a lifetime does not let a cache serve its old copy while it fetches a new "
    "one, or while the origin fails.",
    why="Every visitor who comes just after the copy expires then waits for the origin, and each "
    "of their requests may reach the origin.",
    fix="Add stale-while-revalidate and stale-if-error (RFC 5861), or must-revalidate if an old "
    "copy is never acceptable. Neither works beside s-maxage, which forbids an old copy.",
    check=check,
)
