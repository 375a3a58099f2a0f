"""What the cache in front of a site says of itself."""

import re

from cachectl.edge.caches import CACHES, SharedCache
from cachectl.edge.reply import Reply

_STATUS_HEADERS = (
    "CF-Cache-Status",  # Cloudflare
    "X-Cache",  # CloudFront, Fastly, Akamai, Azure, Squid
    "X-Cache-Status",  # the custom for nginx, as the next two are
    "X-Proxy-Cache",
    "X-FastCGI-Cache",
    "X-Vercel-Cache",
    "X-Nextjs-Cache",
    "X-LiteSpeed-Cache",
    "CDN-Cache",  # Bunny
)
_HIT = re.compile(r"(?i)(?<![a-z])(?:(?:refresh)?hit|stale|updating|revalidated)(?![a-z])")
_MISS = re.compile(r"(?i)miss|pass|expired|dynamic")
_IDS_OF_A_REQUEST = ("x-request-id", "x-correlation-id", "x-amzn-requestid")
# These are added after the cache, for each visitor: by Cloudflare, AWS, Akamai, Imperva, Google,
# Azure and F5.
_COOKIES_OF_THE_FRONT = re.compile(
    r"(__cf\w+|_cfuvid|cf_clearance|AWS[AE]LB[\w-]*|ak_bmsc|bm_\w+|_abck|(visid_)?incap_\w+|nlbi_\d+"
    r"|GCLB|ARRAffinity\w*|BIGipServer\S*|TS01\w+)="
)


def shown_by(reply: Reply) -> list[SharedCache]:
    """The known caches that it passed through."""
    return [
        cache
        for cache in CACHES
        if any(re.search(sign, reply.get(name), re.I) for name, sign in cache.signs.items())
    ]


def from_a_cache(reply: Reply) -> tuple[bool, str] | None:
    """Whether a cache served it, and the header that says so. None if none does."""
    said = []
    if caches := reply.parsed.get("cache-status"):
        hit = any(more.get("hit") is True or more.get("fwd-status") == 304 for _, more in caches)
        said.append((hit, "Cache-Status"))
    for name in _STATUS_HEADERS:
        text = reply.get(name.lower())
        if _HIT.search(text) or _MISS.search(text):
            said.append((bool(_HIT.search(text)), name))
    if ids := reply.get("x-varnish").split():  # a hit also names the request that filled it
        said.append((len(ids) > 1, "X-Varnish"))
    if reply.parsed.get("age"):
        said.append((True, "Age"))
    return max(said, key=lambda each: each[0], default=None)


def is_hit(reply: Reply) -> bool:
    said = from_a_cache(reply)
    return bool(said and said[0])


def had_a_copy(reply: Reply) -> bool:
    """If only one that was too old to serve."""
    said = " ".join(reply.get(name.lower()) for name in ("Cache-Status", *_STATUS_HEADERS))
    return is_hit(reply) or bool(re.search(r"(?i)expired|fwd=stale", said))


def are_one_copy(first: Reply, second: Reply) -> bool:
    """This shows a cache that adds no header of its own."""
    return any(
        first.get(name) and first.get(name) == second.get(name) for name in _IDS_OF_A_REQUEST
    )


def own_cookies(reply: Reply) -> set[str]:
    """Each as name=value."""
    cookies = (text.partition(";")[0].strip() for text in reply.all("set-cookie"))
    return {each for each in cookies if each and not _COOKIES_OF_THE_FRONT.match(each)}
