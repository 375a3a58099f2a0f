from collections.abc import Sequence

from cachectl.edge import front
from cachectl.edge.caches import NGINX, SharedCache, outranking_in, sharing
from cachectl.edge.page import HeaderTrial, Page
from cachectl.edge.reply import Reply
from cachectl.edge.rule import EdgeRule, finding, listed, named, own_page_headers
from cachectl.findings.rule import Finding, Unchecked, Verdicts

_DOUBTS = {
    "unsteady": "it changes between identical requests, which can hide what the headers change",
    "cut short": "only the start of its body was compared",
}


def check(page: Page) -> Verdicts:
    for reply in filter(None, (page.compressed, page.reply)):
        # A file that is stored compressed is the same for every client.
        negotiated = reply.encoding != page.reply.encoding or front.is_hit(page.reply)
        if reply.encoding and negotiated and _lacking(reply, ["accept-encoding"]):
            what = "is compressed for some clients, and has no Vary: Accept-Encoding"
            advice = "A cache can give the compressed copy to a client that cannot read it. Send:"
            fix = [reply.vary_header(["accept-encoding"])]
            yield finding("warning", page, reply, what, advice, fix)
            break
    if page.withheld:
        yield Unchecked(
            f"your headers were not sent, since {page.withheld}. Check the origin's own URL, or "
            "log in as a test user and add --yes"
        )
    elif page.trial and not page.leaked:  # leak-seen has that
        yield from _with_headers(page, page.trial)


def _lacking(reply: Reply, names: Sequence[str]) -> list[str]:
    """A copy that must be confirmed each time is confirmed with the new request's headers."""
    shared = front.is_hit(reply) or any(view.may_be_served_unasked for view in reply.views())
    return [name for name in names if name not in reply.vary] if shared else []


def _with_headers(page: Page, trial: HeaderTrial) -> Verdicts:
    own, leaking = trial.replies[-1], page.would_leak()
    if page.logins and leaking:
        yield _leak(page, trial, leaking)
        return
    if own.status >= 400 or (trial.effect == "same" and own.status >= 300):
        yield Unchecked(f"it answers {own.status} to your headers, so no user's page was seen")
        return
    # The caches have had their say on a login, which leaves the preferences.
    of_own = _lacking(own, [name for name in trial.names if name not in page.logins])
    lacking = of_own or _lacking(page.reply, trial.names)
    if trial.effect == "differs" and lacking:
        reply = own if of_own else page.reply
        what = f"differs with {listed(map(str.title, lacking))}, and its Vary does not say so"
        advice = "A cache can give a client the copy that was made for another. Send:"
        yield finding("warning", page, reply, what, advice, [reply.vary_header(lacking)])
    elif trial.effect != "differs" and (lacking or leaking) and (doubt := _doubt(page, trial)):
        yield Unchecked(doubt)


def _doubt(page: Page, trial: HeaderTrial) -> str | None:
    """Why a difference may not have shown."""
    if trial.effect != "same":
        return _DOUBTS[trial.effect]
    copied = "the requests with your headers from its shared copy; check the origin's own URL"
    if all(map(front.is_hit, trial.replies)):
        return f"a cache answered {copied}"
    if NGINX in page.front and NGINX in sharing(page.reply) and not page.from_a_cache:
        return f"no header says whether nginx answered {copied}"
    return None


def _leak(page: Page, trial: HeaderTrial, caches: Sequence[SharedCache]) -> Finding:
    own = trial.replies[-1]
    what = (
        f"differs with {listed(map(str.title, page.logins))}, and {named(caches)} would give a "
        "user's page to anyone"
    )
    if outranking := outranking_in(own):
        what += f". Some caches obey {listed(outranking)} before Cache-Control"
    if any(login in own.vary for login in page.logins):
        what += ". Not every cache obeys Vary"
    for cache in page.front:
        verb = "would" if cache in caches else "would not"
        what += f". {cache.name} is in front, and by default {verb}"
    advice = "Send these headers to logged-in users, and send any Vary header to everyone:"
    return finding("critical", page, own, what, advice, own_page_headers(page, trial), caches)


RULE = EdgeRule(
    id="vary-missing",
    severity="critical",
    what="A response that a shared cache would store depends on a request header. Either Vary does "
    "not name that header, or the cache ignores Vary for it.",
    why="The cache gives one visitor's copy to the next. If the header is a login, that shows one "
    "user's page to others.",
    fix="Name the header in Vary. Send a user's own pages with Cache-Control: private, no-store, "
    "and with no header that outranks it, such as Surrogate-Control or X-Accel-Expires.",
    check=check,
    guards=True,
)
