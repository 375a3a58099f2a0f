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
        what += f". By its headers, {named(caches)} would do so"
    if trial.at_every_url:
        what += ". The copy is at the URL that visitors use: purge it now, and end that login"
    advice = "Send these to those who log in, and any Vary to everyone. Then purge the cache:"
    if not page.front:
        advice = (
            "The cache does not name itself. It may be in the application, as Django's cache_page "
            f"is: take the page out of it. {advice}"
        )
    elif not any(cache in caches for cache in page.front):
        advice = (
            "The headers that were seen do not explain it. Remove any setting that overrides them, "
            f"such as a forced lifetime, and any page cache in the application. {advice}"
        )
    fix = own_page_headers(page, trial)
    yield finding("critical", page, trial.replies[0], what, advice, fix, caches)


RULE = EdgeRule(
    id="leak-seen",
    severity="critical",
    what="After a request with your headers, a request with none got your page or your cookie.",
    why="A cache stored it, whatever the headers say. The same happens to every user who is the "
    "first to ask for the page.",
    fix="Send a user's own pages with Cache-Control: private, no-store, remove any setting of the "
    "cache that overrides it, and purge the cache.",
    check=check,
    guards=True,
)
