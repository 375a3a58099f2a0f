from cachectl.edge import front
from cachectl.edge.caches import sharing
from cachectl.edge.page import Page
from cachectl.edge.rule import EdgeRule, finding, named, private_headers
from cachectl.findings.rule import Severity, Verdicts

_ADVICE = (
    "The next visitor can get that cookie. Stop setting it here, or keep the response private:"
)


def check(page: Page) -> Verdicts:
    first, second = (front.own_cookies(reply) for reply in page.plain)
    hit = front.is_hit(page.reply)
    if hit and first & second and not page.reply.withholds("set-cookie"):
        what = "sets a cookie, and a cache gave the same one to a second request"
        yield finding(
            "critical", page, page.reply, what, _ADVICE, private_headers(page, page.reply)
        )
        return
    if page.trial and page.trial.cookie_came_back:
        return  # leak-seen has it
    # A hit with a new cookie had it added after the cache.
    plain = [] if hit and second else page.plain
    own = [each for each in page.trial.replies if not front.is_hit(each)] if page.trial else []
    for reply in (*own, *plain):
        cookies = front.own_cookies(reply)
        if not cookies or all(view.withholds("set-cookie") for view in reply.views()):
            continue
        if not (caches := sharing(reply)):
            continue
        # With no lifetime, a cookie that strangers get too is shared only by a cache's own default.
        told = any(view.fresh_s and view.has_lifetime for view in reply.views())
        for_the_user = bool(_names(cookies) - _names(first | second)) or bool(page.logins)
        severity: Severity = "critical" if told or (reply in own and for_the_user) else "warning"
        what = f"sets a cookie on a response that {named(caches)} would give to others"
        yield finding(severity, page, reply, what, _ADVICE, private_headers(page, reply), caches)
        return


def _names(cookies: set[str]) -> set[str]:
    return {each.partition("=")[0] for each in cookies}


RULE = EdgeRule(
    id="cookie-in-shared-cache",
    severity="critical",
    what="A response that a shared cache may store sets a cookie.",
    why="Some caches store the cookie and give it to every visitor, who then share one session. "
    "Others refuse to store the page, so it never hits.",
    fix="Set cookies only on responses with Cache-Control: private.",
    check=check,
    guards=True,
)
