from cachectl.edge.caches import ignoring_private
from cachectl.edge.page import Page
from cachectl.edge.reply import SECONDS, Reply
from cachectl.edge.rule import EdgeRule, finding
from cachectl.findings import fix_lines
from cachectl.findings.rule import Severity, Verdicts

_SHARED = "Cache-Control: public, max-age=60, stale-while-revalidate=30, stale-if-error=600"
_QUESTION = "Is the page the same for every visitor, and may it be a minute old? If so:"


def check(page: Page) -> Verdicts:
    reply = page.reply
    if contradictions := list(reply.contradictions()):
        what = f"has directives that disagree: {'; '.join(contradictions)}"
        advice = (
            "Caches resolve the conflict in different ways. This header keeps the stricter meaning:"
        )
        yield finding("warning", page, reply, what, advice, [_stricter(reply)])
        return
    severity: Severity = "warning"
    if reply.why_not_stored:
        if ignoring_private(reply):
            return  # private-ignored has it
        what = f"may not be stored by a shared cache: {reply.why_not_stored}"
    elif not (reply.has_lifetime or reply.says("no-cache")):
        what = "gives no lifetime, so each cache guesses one, or does not store it"
    elif (reply.lifetime[0] or reply.seconds("stale-while-revalidate")) and not reply.says(
        "no-cache"
    ):
        return
    elif reply.has_validator:
        severity, what = "info", "is never fresh, so a cache must ask the origin each time"
    else:
        what = "is never fresh and has no validator, so a cache cannot use a copy"
    advice = "Every request for the page can reach your application."
    if page.was_hit:
        severity, advice = "info", "The cache in front served it anyway, by a rule of its own."
    shared = _SHARED.replace("Cache-Control", reply.header_name)
    fix = fix_lines.undecided(_QUESTION, [shared])
    if page.varies_by_logins:
        fix = fix_lines.comment(
            "The page varies by a login header. Add --header to see if it is a private page."
        )
    yield finding(severity, page, reply, what, advice, fix)


def _stricter(reply: Reply) -> str:
    if reply.says("no-store"):
        return f"{reply.header_name}: {'private, ' if reply.says('private') else ''}no-store"
    drop = {*(("public", "s-maxage") if reply.says("private") else ())}
    given = (*reply.directives, *reply.unreadable)
    if reply.says("no-cache"):
        drop |= {"immutable", *SECONDS[:3]}
    if reply.says("must-revalidate") or reply.says("proxy-revalidate") or "s-maxage" in given:
        drop |= {*SECONDS[2:]}
    times = {name: reply.shortest(name) for name in given if name in SECONDS and name not in drop}
    if reply.says("no-cache"):
        times["max-age"] = 0  # Fastly ignores no-cache, and would use its default lifetime
    return reply.header(times, drop)


RULE = EdgeRule(
    id="uncacheable",
    severity="warning",
    what="A shared cache cannot serve a page by itself, or its directives contradict each other.",
    why="Every request then reaches your application. That is correct for a user's own page: add a "
    "waiver for such a page.",
    fix="Give a page that is the same for everyone a lifetime, such as Cache-Control: public, "
    "max-age=60.",
    check=check,
)
