from cachectl.edge import front
from cachectl.edge.page import Page
from cachectl.edge.rule import EdgeRule, finding, private_headers
from cachectl.findings.rule import Verdicts
from cachectl.units import format_duration

_ADVICE = (
    "The next visitor can get that cookie. Stop setting it here, or keep the response private:"
)


def check(page: Page) -> Verdicts:
    first, second = (front.own_cookies(reply) for reply in page.plain[:2])
    hit = front.is_hit(page.reply)
    if hit and first & second and not page.reply.withholds("set-cookie"):
        what = "sets a cookie, and a cache gave the same one to a second request"
        yield finding("critical", page, page.reply, what, _ADVICE, private_headers(page.reply))
        return
    # A hit with a new cookie had it added after the cache.
    replies = [*([] if hit and second else page.plain), *(page.trial.replies if page.trial else ())]
    for reply in replies:
        replayed = not front.is_hit(reply) or reply in page.plain
        storing = [
            view
            for view in reply.views()
            if (view.is_cacheable or view.may_be_served_unasked)
            and not view.withholds("set-cookie")
        ]
        if not (front.own_cookies(reply) and storing and replayed):
            continue
        sure = max(view.fresh_s * view.has_lifetime for view in storing)
        kept = f"serve for {format_duration(sure)}" if sure else "store"
        what = f"sets a cookie on a response that a shared cache may {kept}"
        fix = private_headers(reply)
        yield finding("critical" if sure else "warning", page, reply, what, _ADVICE, fix)
        return


RULE = EdgeRule(
    id="cookie-in-shared-cache",
    severity="critical",
    what="A response that a shared cache may store sets a cookie.",
    why="Some caches store the cookie and give it to every visitor, who then share one session. "
    "Others refuse to store the page, so it never hits.",
    fix="Set cookies only on responses with Cache-Control: private.",
    check=check,
    any_status=True,
)
