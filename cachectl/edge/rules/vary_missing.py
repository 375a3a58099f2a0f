import re

from cachectl.edge import front
from cachectl.edge.page import HeaderTrial, Page
from cachectl.edge.reply import Reply
from cachectl.edge.rule import EdgeRule, finding, private_headers
from cachectl.findings.rule import Unchecked, Verdicts

# Any other header may be a login.
_PREFERENCE = re.compile(r"accept(-\w+)?|user-agent|origin|sec-ch-.*|save-data|dpr")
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
    if page.trial:
        yield from _with_headers(page, page.trial)


def _lacking(reply: Reply, names: list[str]) -> list[str]:
    """A copy that must be confirmed each time is confirmed with the new request's headers."""
    shared = front.is_hit(reply) or any(view.may_be_served_unasked for view in reply.views())
    return [name for name in names if name not in reply.vary] if shared else []


def _with_headers(page: Page, trial: HeaderTrial) -> Verdicts:
    own, names = trial.replies[-1], list(trial.names)
    of_own, of_plain = _lacking(own, names), _lacking(page.reply, names)
    if not (lacking := of_own or of_plain):
        return
    if trial.effect != "differs":
        if trial.effect != "same":
            yield Unchecked(_DOUBTS[trial.effect])
        elif all(map(front.is_hit, trial.replies)):
            yield Unchecked(
                "a cache answered the requests with your headers from its shared copy; "
                "check the origin's own URL"
            )
        return
    which = " and ".join(name.title() for name in lacking)
    personal = not all(map(_PREFERENCE.fullmatch, lacking))
    if of_own and personal:
        what = f"differs with {which}, and a shared cache may give that response to anyone"
        advice = "Send these to those who give that header, and the Vary to everyone:"
        fix = [*private_headers(own), own.vary_header(lacking)]
        yield finding("critical", page, own, what, advice, fix)
    else:
        reply = own if of_own else page.reply
        what = f"differs with {which}, and its Vary does not say so"
        advice = "A cache can give a client the copy that was made for another. Send:"
        yield finding("warning", page, reply, what, advice, [reply.vary_header(lacking)])


RULE = EdgeRule(
    id="vary-missing",
    severity="critical",
    what="A response that a shared cache may store differs with a request header that its Vary "
    "does not name.",
    why="The cache gives one visitor's copy to the next. If the header is a login, that shows one "
    "user's page to others.",
    fix="Name the header in Vary, and mark a user's own pages with Cache-Control: private.",
    check=check,
    any_status=True,
)
