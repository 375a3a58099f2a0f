from cachectl.edge.page import Page
from cachectl.edge.rule import EdgeRule, finding, named, own_page_headers
from cachectl.findings.rule import Verdicts


def check(page: Page) -> Verdicts:
    trial = page.trial
    if not trial or not (page.leaked or trial.cookie_came_back):
        return
    thing = "page" if page.leaked else "cookie"
    what = f"gave your {thing} to a request with no login"
    if page.front:
        what += f", through {named(page.front)}"
    if caches := page.would_leak():
        what += f". Given the page's headers, {named(caches)} would leak it"
    if trial.at_every_url:
        what += ". The copy is at the URL that visitors use: purge it now, and end that login"
    advice = (
        "Send these headers to logged-in users, and send any Vary header to everyone. Then purge "
        "the cache:"
    )
    if not page.front:
        advice = (
            "No header identifies the cache. It may be inside the application, like Django's "
            f"cache_page. If so, stop caching this page there. {advice}"
        )
    elif not any(cache in caches for cache in page.front):
        advice = (
            "The response headers do not explain the leak. Remove any setting that overrides them, "
            f"such as a forced lifetime, and any page cache in the application. {advice}"
        )
    fix = own_page_headers(page, trial)
    yield finding("critical", page, trial.replies[0], what, advice, fix, caches)


RULE = EdgeRule(
    id="leak-seen",
    severity="critical",
    what="After a request with your headers, a request with none got your page or your cookie.",
    why="A cache stored your response, whatever the headers say. The same happens to every user "
    "who is the first to ask for the page.",
    fix="Send a user's own pages with Cache-Control: private, no-store, remove any setting of the "
    "cache that overrides it, and purge the cache.",
    check=check,
    guards=True,
)
