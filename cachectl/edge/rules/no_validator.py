from cachectl.edge.page import Page
from cachectl.edge.rule import EdgeRule, finding
from cachectl.findings import fix_lines
from cachectl.findings.rule import Unchecked, Verdicts

_ADVICE = "When its copy expires, a cache must fetch the whole body again."
_FIX = fix_lines.undecided(
    "Have the application send a digest of the body, and answer 304 when If-None-Match has it:",
    ['ETag: "DIGEST"'],
)


def check(page: Page) -> Verdicts:
    reply, answer = page.reply, page.conditional
    if reply.why_not_stored or reply.says("immutable") or reply.status != 200:
        return
    name = "ETag" if reply.get("etag") else "Last-Modified"
    if answer is None and reply.has_validator:
        yield Unchecked(f"its {name} is not plain ASCII")
    elif answer is None:
        yield finding("info", page, reply, "has no ETag and no Last-Modified", _ADVICE, _FIX)
    elif answer.status == 304:
        return
    elif answer.status != 200:
        yield Unchecked(f"it answered a conditional request with {answer.status}")
    elif answer.get(name.lower()) == reply.get(name.lower()):
        what = f"answers 200, not 304, to a request that has its current {name}"
        yield finding("warning", page, reply, what, _ADVICE, _FIX)
    elif page.changed:
        yield Unchecked("it changed before the conditional request")
    else:
        what = f"has a new {name} for the same body, so a conditional request gets no 304"
        yield finding("warning", page, reply, what, _ADVICE, _FIX)


RULE = EdgeRule(
    id="no-validator",
    severity="warning",
    what="A page has no validator (ETag or Last-Modified), or does not answer 304 to a request "
    "that sends its validator.",
    why="With a validator, a cache renews its copy with a short answer that has no body.",
    fix="Send an ETag that depends only on the content, and honour If-None-Match.",
    check=check,
)
