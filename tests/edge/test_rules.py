import gzip
import itertools
import secrets

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.edge.caches import CACHES
from cachectl.edge.front import from_a_cache
from cachectl.edge.reply import SECONDS, Reply
from cachectl.edge.rules.uncacheable import _stricter
from cachectl.keynames.urls import shown_url
from tests.web import serving

GOOD = "public, max-age=60, stale-while-revalidate=30, stale-if-error=600"
NOON, LATER = "Sun, 01 Mar 2026 12:00:00 GMT", "Sun, 01 Mar 2026 12:10:00 GMT"


def reply(status=200, **headers):
    pairs = [(n.replace("_", "-").encode(), v.encode("latin-1")) for n, v in headers.items()]
    return Reply(status, pairs)


def page(body=lambda request: b"page", **changes):
    """A sound one, but for the changes. A header's value can depend on the request."""

    def answer(request):
        given = {"Cache_Control": GOOD, "ETag": '"1"', **changes}
        values = {n.replace("_", "-"): v(request) if callable(v) else v for n, v in given.items()}
        headers = {name: value for name, value in values.items() if value}
        if request.headers["If-None-Match"] == headers.get("ETag", ""):
            return 304, headers, b""
        return 200, headers, body(request)

    return answer


@pytest.mark.parametrize(
    ("headers", "cacheable", "fresh_s"),
    [
        ({"cache_control": "Max-Age=60, S-MAXAGE=300"}, True, 300),
        ({"cache_control": 'max-age="60", max-age=5'}, True, 60),
        ({"cache_control": "max-age=60", "date": NOON, "expires": LATER}, True, 60),
        ({"date": NOON, "expires": LATER}, True, 600),
        ({"date": NOON, "expires": "0"}, False, 0),
        ({"date": LATER, "last_modified": NOON}, True, 60),
        ({"cache_control": "max-age=1h", "date": NOON, "expires": LATER}, False, 0),
        ({"cache_control": "no-cache, max-age=60", "etag": '"1"'}, True, 0),
        ({"cache_control": "private, max-age=60"}, False, 0),
        ({"cache_control": 'private="Set-Cookie", max-age=60'}, True, 60),
        ({"cache_control": 'private="Set-Cookie", private, max-age=60'}, False, 0),
        ({"cache_control": "max-age=60", "vary": "Accept, *"}, False, 0),
        ({"cache_control": "no-store", "cdn_cache_control": "max-age=9"}, True, 9),
        ({"status": 302, "etag": '"1"'}, False, 0),
        ({"cache_control": f"max-age={10**20}"}, True, 2**31),
    ],
)
def test_what_a_shared_cache_may_do(headers, cacheable, fresh_s):
    assert (reply(**headers).is_cacheable, reply(**headers).fresh_s) == (cacheable, fresh_s)


@pytest.mark.parametrize(
    ("headers", "hit"),
    [
        ({"cache_status": 'origin; fwd=uri-miss, "a cdn"; hit'}, True),
        ({"cache_status": "whitehit; fwd=stale"}, False),
        ({"cf_cache_status": "DYNAMIC"}, False),
        ({"x_cache": "MISS, HIT"}, True),
        ({"x_cache": "Miss from cloudfront"}, False),
        ({"x_cache": "MISS from whitehall.example"}, False),
        ({"x_cache": "TCP_MEM_HIT"}, True),
        ({"x_cache": "RefreshHit from cloudfront"}, True),
        ({"x_varnish": "5 3"}, True),
        ({"age": "7"}, True),
        ({"age": "0"}, None),
    ],
)
def test_who_served_it(headers, hit):
    assert (from_a_cache(reply(**headers)) or [None])[0] is hit


WORDS = ["public", "private", "no-store", "no-cache", "immutable", "must-revalidate"]
WORDS += [f"{name}={value}" for name in SECONDS for value in (0, 5, 60, "x")]


@given(st.lists(st.sampled_from(WORDS), max_size=6), st.sampled_from([", ", "; "]))
def test_the_fix_for_a_contradiction_has_none_and_allows_no_more(words, separator):
    before = reply(cache_control=separator.join(words), etag='"1"')
    after = reply(cache_control=_stricter(before).partition(": ")[2], etag='"1"')
    assert list(after.contradictions()) == []
    assert not ("s-maxage" in after.directives and after.directives.keys() & SECONDS[2:])
    assert bool(after.why_not_stored) == bool({"private", "no-store"} & {*words})
    assert (after.fresh_s <= before.fresh_s, after.is_cacheable <= before.is_cacheable) == (1, 1)


NAMES = "cache_control cdn_cache_control cache_status vary age date expires last_modified"
NAMES += " surrogate_control x_accel_expires cloudflare_cdn_cache_control"
PIECES = st.sampled_from([*WORDS, *',;="()*? \t\xff', "hit", "fwd", "-1", "1.5", "?1", "@", NOON])


@given(st.dictionaries(st.sampled_from(NAMES.split()), st.lists(PIECES, max_size=6).map("".join)))
def test_no_header_raises(headers):
    made = reply(**headers)
    assert made.fresh_s >= 0
    assert all((copy.seconds or 0) >= 0 for c in CACHES if (copy := c.copy_of(made)))
    assert _stricter(made).startswith(made.header_name)
    assert from_a_cache(made) is None or from_a_cache(made)[1]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://a.example/blog/how-to-cache-in-2026?page=2&sort=price", None),
        ("http://[::1]:80/u/{id}/caf%C3%A9?id={id}", None),
        ("https://u:p%40w@a.example/x#token", "https://a.example/x"),
        ("https://u:p/w@a.example/x", "https://<hidden>"),
        ("https://a.example/?token=abc&q=Zm9vYg", "https://a.example/?token=<hidden>&q=<hidden>"),
        ("https://a.example/r/9f8a7b6c5d4e3f2a1b0c/x", "https://a.example/r/<hidden>/x"),
        ("https://a.example/u/ann%40example.com", "https://a.example/u/<email>"),
        ("https://a.example/Zk3pQ9xLm2Vb?jwt=word", "https://a.example/<hidden>?jwt=<hidden>"),
        ("https://a.example/x;jsessionid=1", "https://a.example/x;<hidden>"),
    ],
)
def test_urls_are_shown_without_secrets(url, shown):
    assert shown_url(url) == shown_url(shown_url(url)) == (shown or url)


def greeting(request):
    return f"<p>Hello {request.headers['Cookie'] or request.headers['Authorization']}</p>".encode()


def with_a_nonce(body):
    return lambda request: body(request) + f'<i nonce="{secrets.token_hex()}">'.encode()


def private_for_users(request):
    return "private" if request.headers["Cookie"] else GOOD


def gzipped(request):
    return "gzip" * ("gzip" in request.headers["Accept-Encoding"])


COUNT = itertools.count()
COOKIE, OWN_CACHE = "cookie-in-shared-cache", {"Cache_Control": "private"}
CASES = {
    "sound": (page(), {}),
    "an asset": (page(Cache_Control="max-age=31536000, immutable", ETag=None), {}),
    "a cookie": (page(Set_Cookie="sid=s3cret"), {COOKIE: "critical"}),
    "a user's cookie": (page(Set_Cookie=lambda r: r.headers["Cookie"]), {COOKIE: "critical"}),
    "the front's cookie": (page(Set_Cookie=["__cf_bm=1", "AWSALB=2"]), {}),
    "a cookie after the cache": (
        page(Set_Cookie=lambda _: f"a={next(COUNT)}", Age="3"),
        {"vary-missing": None},
    ),
    "a withheld cookie": (
        page(Set_Cookie="a=1", Cache_Control=GOOD + ', no-cache="Set-Cookie"'),
        {},
    ),
    "a private cookie": (page(Set_Cookie="a=1", **OWN_CACHE), {"uncacheable": "warning"}),
    "silence": (
        page(Set_Cookie="a=1", Cache_Control=None, ETag=None),
        {COOKIE: "warning", "uncacheable": "warning", "no-validator": "info"},
    ),
    "a leak": (page(greeting), {"vary-missing": "critical"}),
    "a leak behind a nonce": (page(with_a_nonce(greeting)), {"vary-missing": "critical"}),
    "a leak under an odd date": (
        page(greeting, Cache_Control=None, Expires="Fri, 01 Jan 2038 00:00:00 +0000"),
        {"vary-missing": "critical"},
    ),
    "a leak between semicolons": (
        page(greeting, Cache_Control=GOOD.replace(",", ";")),
        {"vary-missing": "critical"},
    ),
    "a leak past the CDN": (
        page(greeting, CDN_Cache_Control="no-store"),
        {"vary-missing": "critical"},
    ),
    "a leak in an outage": (
        page(greeting, Cache_Control="max-age=0, stale-if-error=60"),
        {"vary-missing": "critical"},
    ),
    "an odd tag": (page(ETag='"caf\xe9"'), {"no-validator": None}),
    "a nonce": (page(with_a_nonce(lambda _: b"page")), {"vary-missing": None}),
    "users get the public page": (
        page(greeting, Cache_Control=private_for_users),
        {"vary-missing": "warning"},
    ),
    "a login done right": (page(greeting, Cache_Control=private_for_users, Vary="cookie"), {}),
    "gzip": (
        page(lambda r: gzip.compress(b"x") if gzipped(r) else b"x", Content_Encoding=gzipped),
        {"vary-missing": "warning"},
    ),
    "gzip done right": (page(Content_Encoding=gzipped, Vary="Accept-Encoding"), {}),
    "a compressed file": (page(Content_Encoding="gzip"), {}),
    "by agent": (page(Vary="Accept-Encoding, User-Agent"), {"vary-too-wide": "warning"}),
    "by a cookie that changes nothing": (page(Vary="Cookie"), {"vary-too-wide": "warning"}),
    "by anything": (page(Vary="*"), {"vary-too-wide": "warning"}),
    "no-store": (page(Cache_Control="no-store, max-age=0"), {"uncacheable": "warning"}),
    "no-cache": (page(Cache_Control="no-cache"), {"uncacheable": "info"}),
    "a contradiction": (page(Cache_Control=GOOD + ", max-age=5"), {"uncacheable": "warning"}),
    "no validator": (page(ETag=None), {"no-validator": "info"}),
    "no 304": (page(ETag=None, Last_Modified=NOON), {"no-validator": "warning"}),
    "a new tag each time": (page(ETag=lambda _: f'"{next(COUNT)}"'), {"no-validator": "warning"}),
    "no stale copies": (page(Cache_Control="max-age=60"), {"no-stale-serving": "info"}),
    "none beside s-maxage": (page(Cache_Control="s-maxage=60"), {}),
    "a private page": (page(greeting, Cache_Control="private, no-store", ETag=None), {}),
    "a page that quotes its URL": (page(lambda r: r.path.encode()), {}),
    "private, and the same for all": (
        page(Cache_Control="private", Surrogate_Control="max-age=60"),
        {"private-ignored": "warning"},
    ),
    "none on purpose": (page(Cache_Control="max-age=60, must-revalidate"), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_page_gets_its_findings_and_no_others(cachectl, case):
    answer, expected = CASES[case]
    with serving(answer) as site:
        done = cachectl("edge", site.url, "-H", "Cookie: sid=s3cret", "--format", "json")
    found = {each["rule"]: each["severity"] for each in done.json["findings"]}
    assert found | {each["rule"]: None for each in done.json["unchecked"]} == expected
    assert all(each["fix"] and each["url"] == site.url for each in done.json["findings"])
    assert ("s3cret" in done.words, len(site.requests) <= 13) == (False, True)


@pytest.mark.parametrize(
    "case", ["a cookie", "a leak", "gzip", "a contradiction", "no stale copies"]
)
def test_a_pasted_fix_ends_the_finding(cachectl, case):
    answer, pasted = CASES[case][0], {}

    def fixed(request):
        status, headers, body = answer(request)
        return status, headers | pasted, body

    with serving(fixed) as site:
        words = ("edge", site.url, "-H", "Cookie: a=1", "--format", "json")
        (finding,) = cachectl(*words).json["findings"]
        pasted |= dict(line.split(": ") for line in finding["fix"].splitlines())
        assert finding["rule"] not in [each["rule"] for each in cachectl(*words).json["findings"]]


def test_it_names_the_header_that_matters(cachectl):
    headers = ("-H", "X-Trace: 1", "-H", "Authorization: Bearer t", "-H", "Accept-Language: de")
    with serving(page(greeting)) as site:
        (finding,) = cachectl("edge", site.url, *headers, "--format", "json").json["findings"]
    assert finding["fix"].splitlines()[1] == "Vary: Authorization"


def test_no_ready_line_shares_a_page_that_leaks(cachectl):
    with serving(page(Set_Cookie="a=1", Cache_Control="public, max-age=60")) as site:
        leak, lesser = cachectl("edge", site.url, "--format", "json").json["findings"]
    assert ("private" in leak["fix"], {line[0] for line in lesser["fix"].splitlines()}) == (
        1,
        {"#"},
    )


def test_two_logins_do_not_hide_each_other(cachectl):
    def either(request):
        known = request.headers["Cookie"] or request.headers["Authorization"]
        return f"{bool(known)} {request.headers['Accept-Language']}".encode()

    headers = ("-H", "Cookie: a", "-H", "Authorization: b", "-H", "Accept-Language: de")
    with serving(page(either, Vary="Accept-Language")) as site:
        (finding,) = cachectl("edge", site.url, *headers, "--format", "json").json["findings"]
    assert finding["fix"].endswith("Vary: Accept-Language, Cookie, Authorization")
