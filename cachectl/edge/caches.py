"""How each well-known cache treats a response by default.

Each is taken to be switched on for the page, and to pass a login on to the origin. Where versions
differ, the one that stores more counts. docs/edge.md has the same table in words.
"""

import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from email.utils import formatdate, mktime_tz, parsedate_tz

from cachectl.edge.reply import SECONDS, Reply

# The headers that some cache obeys before Cache-Control, and the value that forbids a copy.
OUTRANKING = {
    "Surrogate-Control": "no-store",
    "CDN-Cache-Control": "no-store",
    "Cloudflare-CDN-Cache-Control": "no-store",
    "X-Accel-Expires": "0",
}
_DEFAULT = "its default"
_FORBIDDING = re.compile(r"(?i)no-cache|no-store|private")  # also inside another word


@dataclass(frozen=True)
class KeptCopy:
    seconds: int | None  # served without asking the origin, fresh or stale; None if it may guess
    source: str


@dataclass(frozen=True, kw_only=True, eq=False)
class SharedCache:
    name: str
    sources: Sequence[str]
    copy_of: Callable[[Reply], KeptCopy | None]
    varies_by: Callable[[Reply], Collection[str]] = lambda reply: reply.vary
    # Whether it stores nothing of this reply to a request with this login.
    spares: Callable[[Reply, str], bool] = lambda reply, login: False
    keys_on_query: bool = True
    signs: Mapping[str, str] = field(default_factory=dict)  # a header, and a pattern in it
    hides: str | None = None  # a header that it obeys and does not pass on
    habit: str = ""  # follows "which"

    def shares(self, reply: Reply, logins: Sequence[str] = (), got_304: bool = False) -> bool:
        """Whether a request without these logins would get the reply that was made for them.

        `got_304` says that the origin confirms that copy to such a request.
        """
        copy = self.copy_of(reply)
        if copy is None or (copy.seconds == 0 and not got_304):
            return False
        return not any(self.spares(reply, name) or name in self.varies_by(reply) for name in logins)


def sharing(reply: Reply, *logins: str) -> list[SharedCache]:
    return [cache for cache in CACHES if cache.shares(reply, logins)]


def outranking_in(*replies: Reply) -> list[str]:
    return [name for name in OUTRANKING if any(reply.all(name.lower()) for reply in replies)]


def ignoring_private(reply: Reply) -> list[SharedCache]:
    """The caches that would share a reply whose Cache-Control forbids it."""
    own_word = reply.by("Cache-Control")
    return sharing(reply) if own_word.says("private") or own_word.says("no-store") else []


def _as_told(reply: Reply, header: str, default_s: int | None) -> KeptCopy | None:
    """By the RFC's meaning of one header's directives. With no default, it needs a lifetime."""
    view = reply.by(header)
    if view.says("private") or view.says("no-store") or "*" in view.vary:
        return None
    if view.says("no-cache"):
        return KeptCopy(0, header)
    if view.has_lifetime and "max-age" not in view.unreadable:
        source = "Expires" if view.lifetime[1] == "expires" else header
        return KeptCopy(view.lifetime[0] + max(view.stale_s.values(), default=0), source)
    return KeptCopy(default_s, _DEFAULT) if default_s else None


def _unless_public(reply: Reply, login: str) -> bool:
    allowing = {"public", "s-maxage", "must-revalidate"}
    views = [*reply.views(), reply.by(_cloudflare_header(reply))]
    return login == "authorization" and not any(allowing & view.directives.keys() for view in views)


def _number(text: str, pattern: str) -> int | None:
    """The digits after the pattern: 0 if there are none, and None without the pattern."""
    match = re.search(rf"(?ia){pattern}0*(\d{{0,9}})", text)
    return int(match[1] or 0) if match else None


def _stale_s(text: str) -> int:
    return max(_number(text, f"{name}=") or 0 for name in SECONDS[2:])


def _expires(reply: Reply) -> tuple[str, int | None]:
    """Its text, and its time as a lenient reader takes it."""
    text = next(iter(reply.all("expires")), "")
    try:
        parts = parsedate_tz(text)
        return text, mktime_tz(parts) if parts else None
    except (ValueError, OverflowError):
        return text, None


def _now_s(reply: Reply) -> int:
    return int(reply.parsed.get("date") or time.time())


def _rfc(reply: Reply) -> KeptCopy | None:
    copies = []
    for view in reply.views():
        if view.may_be_served_unasked and not view.has_lifetime:
            return KeptCopy(None, "a guess")
        if not view.why_not_stored and "*" not in view.vary:
            seconds = view.fresh_s + max(view.stale_s.values(), default=0)
            copies.append(KeptCopy(seconds, view.header_name))
    return max(copies, key=lambda copy: copy.seconds or 0, default=None)


def _varnish(reply: Reply) -> KeptCopy | None:
    surrogate = reply.all("surrogate-control")
    if surrogate:  # it takes no lifetime from this header, and only looks for this word
        forbidden = "no-store" in surrogate[0].lower()
    else:
        forbidden = bool(_FORBIDDING.search(reply.get("cache-control")))
    if forbidden or reply.all("set-cookie") or reply.get("vary") == "*":
        return None
    if reply.status not in (200, 203, 204, 300, 301, 302, 307, 404, 410, 414):
        return None
    seconds, source = _varnish_lifetime(reply)
    grace_s = _number(reply.get("cache-control"), "stale-while-revalidate=") or 0
    return KeptCopy(seconds + grace_s, source) if seconds > 0 else None


def _varnish_lifetime(reply: Reply) -> tuple[int, str]:
    for name in ("s-maxage", "max-age"):
        if found := re.search(rf"(?i)(?:^|,)\s*{name}(?![\w-])([^,]*)", reply.get("cache-control")):
            if (seconds := _number(found[1], r"^\s*=\s*\+?")) is not None:
                return seconds, "Cache-Control"
            break
    text, expires_s = _expires(reply)
    # It takes 0, the first second of 1970 and a date with the wrong weekday for no date at all.
    if expires_s and expires_s > _now_s(reply):
        return expires_s - _now_s(reply), "Expires"
    if expires_s and expires_s > 0 and text == formatdate(expires_s, usegmt=True):
        return 0, "Expires"
    return 0 if reply.status in (302, 307) else 120, _DEFAULT


def _nginx(reply: Reply) -> KeptCopy | None:
    lines, own = reply.all("cache-control"), reply.all("x-accel-expires")[:1]
    if reply.all("set-cookie") or "*" in reply.all("vary"):
        return None
    stale_s = _stale_s(",".join(lines))
    if own and (found := re.fullmatch(r"(?a)(@?)(\d{1,18})", own[0])):
        seconds = int(found[2]) - (_now_s(reply) if found[1] else 0)
        forbidden = seconds + stale_s <= 0 or not int(found[2])
        return None if forbidden else KeptCopy(seconds + stale_s, "X-Accel-Expires")
    lifetimes = [seconds for seconds in map(_nginx_lifetime, lines) if seconds is not None]
    # Beside an X-Accel-Expires that it cannot read, it skips all lines after the first lifetime.
    if 0 in lifetimes and not own:
        return None
    if any(lifetimes):
        return KeptCopy(max(lifetimes) + stale_s, "Cache-Control")
    _, expires_s = _expires(reply)
    if expires_s is not None and expires_s >= _now_s(reply):  # it lasts through its last second
        return KeptCopy(max(expires_s - _now_s(reply), 1) + stale_s, "Expires")
    return None


def _nginx_lifetime(line: str) -> int | None:
    """0 if this line of Cache-Control forbids a copy, as a lifetime such as 5m does."""
    if _FORBIDDING.search(line):
        return 0
    for name in ("s-maxage", "max-age"):
        if found := re.search(rf"(?i){name}=([^,; ]*)", line):
            return _number(found[1], r"^(?=\d+$)") or 0
    return None


def _last_vary(reply: Reply) -> list[str]:
    """nginx before 1.23 reads only the last of several Vary lines."""
    return re.split(r"[ ,]+", "".join(reply.all("vary")[-1:]).lower())


def _cloudflare_header(reply: Reply) -> str:
    order = ("Cloudflare-CDN-Cache-Control", "CDN-Cache-Control", "Surrogate-Control")
    return next((name for name in order if reply.all(name.lower())), "Cache-Control")


def _cloudflare(reply: Reply) -> KeptCopy | None:
    if reply.all("set-cookie"):
        return None
    default_s = {200: 7200, 206: 7200, 301: 7200, 302: 1200, 303: 1200, 404: 180, 410: 180}
    return _as_told(reply, _cloudflare_header(reply), default_s.get(reply.status))


def _fastly(reply: Reply) -> KeptCopy | None:
    text, surrogate = reply.get("cache-control"), reply.get("surrogate-control")
    if reply.all("set-cookie") or re.search("(?i)private|no-store", text) or "*" in reply.vary:
        return None
    if reply.status not in (200, 203, 300, 301, 302, 404, 410):
        return None
    stale_s = _stale_s(f"{surrogate},{text}")
    if (seconds := _number(surrogate, "max-age=")) is not None:
        source = "Surrogate-Control"
    elif (view := reply.by("Cache-Control")).has_lifetime:
        seconds = view.lifetime[0]
        source = "Expires" if view.lifetime[1] == "expires" else "Cache-Control"
    else:
        seconds, source = 3600, _DEFAULT
    return KeptCopy(seconds + stale_s, source) if seconds + stale_s else None


def _cloudfront(reply: Reply) -> KeptCopy | None:
    if reply.status < 400:
        return _as_told(reply, "Cache-Control", 86_400)
    if reply.status in (404, 414, 500, 501, 502, 503, 504):
        return _as_told(reply, "Cache-Control", 10)
    if reply.status in (400, 403, 405, 412, 415):
        return _as_told(reply, "Cache-Control", None)
    return None


RFC = SharedCache(
    name="an RFC 9111 cache",
    sources=["https://www.rfc-editor.org/rfc/rfc9111", "https://www.rfc-editor.org/rfc/rfc9213"],
    copy_of=_rfc,
    spares=_unless_public,
)
VARNISH = SharedCache(
    name="Varnish",
    sources=[
        "https://github.com/varnishcache/varnish-cache/blob/master/bin/varnishd/builtin.vcl",
        "https://github.com/varnishcache/varnish-cache/blob/master/bin/varnishd/cache/cache_rfc2616.c",
    ],
    copy_of=_varnish,
    spares=lambda reply, login: login in ("cookie", "authorization"),
    signs={"x-varnish": ".", "via": r"\(Varnish/"},
    habit="by default stores no answer to a request with Cookie or Authorization, but recognises "
    "no other login header",
)
NGINX = SharedCache(
    name="nginx",
    sources=["https://github.com/nginx/nginx/blob/master/src/http/ngx_http_upstream.c"],
    copy_of=_nginx,
    varies_by=_last_vary,
    signs={"server": "^(nginx|openresty)"},
    hides="X-Accel-Expires",
    habit="with proxy_cache on stores a logged-in user's page like any other",
)
CLOUDFLARE = SharedCache(
    name="Cloudflare",
    sources=[
        "https://developers.cloudflare.com/cache/concepts/default-cache-behavior/",
        "https://developers.cloudflare.com/cache/concepts/cache-control/",
        "https://developers.cloudflare.com/cache/concepts/cdn-cache-control/",
    ],
    copy_of=_cloudflare,
    varies_by=lambda reply: ["accept-encoding"],
    spares=_unless_public,
    signs={"cf-ray": ".", "cf-cache-status": ".", "server": "^cloudflare"},
    hides="Cloudflare-CDN-Cache-Control",
    habit="ignores Vary, and stores HTML and JSON only where a cache rule says so",
)
FASTLY = SharedCache(
    name="Fastly",
    sources=[
        "https://www.fastly.com/documentation/guides/concepts/cache/cache-freshness",
        "https://www.fastly.com/documentation/reference/vcl/subroutines/fetch",
    ],
    copy_of=_fastly,
    signs={"x-served-by": r"\bcache-", "x-fastly-request-id": "."},
    hides="Surrogate-Control",
    habit="by default ignores no-cache, and stores a logged-in user's page like any other",
)
CLOUDFRONT = SharedCache(
    name="CloudFront",
    sources=[
        "https://docs.aws.amazon.com/AmazonCloudFront/latest/DeveloperGuide/Expiration.html",
        "https://docs.aws.amazon.com/AmazonCloudFront/latest/DeveloperGuide/using-managed-cache-policies.html",
    ],
    copy_of=_cloudfront,
    varies_by=lambda reply: ["accept-encoding"],
    keys_on_query=False,
    signs={"x-amz-cf-id": ".", "via": "cloudfront", "x-cache": "cloudfront"},
    habit="ignores Vary, and stores even a private page if its policy's minimum TTL is above 0",
)
CACHES = (VARNISH, NGINX, CLOUDFLARE, FASTLY, CLOUDFRONT, RFC)
