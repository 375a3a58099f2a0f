"""Who would leak what. test_real_caches.py checks Varnish and nginx against the programs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.edge.caches import CACHES, sharing
from cachectl.edge.front import shown_by
from cachectl.edge.judge import _verdicts
from cachectl.edge.page import HeaderTrial, Page
from cachectl.findings.rule import Finding
from tests.edge.test_rules import WORDS, page, reply
from tests.support import ROOT
from tests.web import serving

RFC, CDNS = "an RFC 9111 cache", ["Cloudflare", "Fastly", "CloudFront"]
SURROGATE = {"Cache_Control": "private, no-store", "Surrogate_Control": "max-age=3600"}


@pytest.mark.parametrize(
    ("login", "headers", "leaking"),
    [
        ("X-Key", SURROGATE, ["Varnish", "Cloudflare"]),
        ("Cookie", SURROGATE, ["Cloudflare"]),
        ("Cookie", SURROGATE | {"Surrogate_Control": "no-store"}, []),
        ("Cookie", {"Cache_Control": "no-cache", "X_Accel_Expires": "3600"}, ["nginx", "Fastly"]),
        (
            "Cookie",
            {"Cache_Control": "private", "Cloudflare_CDN_Cache_Control": "max-age=60"},
            ["Cloudflare"],
        ),
        ("Authorization", {"Cache_Control": "max-age=300"}, ["nginx", "Fastly", "CloudFront"]),
        ("Authorization", {"Cache_Control": "s-maxage=300"}, ["nginx", *CDNS, RFC]),
        (
            "Authorization",
            {"Cache_Control": "max-age=9", "CDN_Cache_Control": "public, max-age=9"},
            ["nginx", *CDNS, RFC],
        ),
        (
            "Cookie",
            {"Cache_Control": "public, max-age=300", "Vary": "Cookie"},
            ["Cloudflare", "CloudFront"],
        ),
        ("Cookie", {"Cache_Control": None}, [*CDNS, RFC]),
        ("X-Key", {"Cache_Control": None, "Expires": "0"}, ["Varnish"]),
        ("Cookie", {"Cache_Control": "no-cache, max-age=0"}, []),
        # The origin confirms the user's copy to a stranger, since both have this tag.
        (
            "Cookie",
            {"Cache_Control": "max-age=0", "ETag": '"1"'},
            ["Cloudflare", "CloudFront", RFC],
        ),
        ("Cookie", {"Cache_Control": "max-age=300", "Vary": "*"}, []),
    ],
)
def test_who_would_leak_it_and_that_the_fix_stops_them(cachectl, login, headers, leaking):
    headers = {"ETag": None, **headers}

    def answer(request):
        return page(lambda r: f"Hello {r.headers[login]}".encode(), **headers)(request)

    def critical():
        told = cachectl("edge", site.url, "-H", f"{login}: ann", "--format", "json").json
        return [each for each in told["findings"] if each["severity"] == "critical"]

    with serving(answer) as site:
        found = critical()
        assert [each["evidence"]["caches"] for each in found] == ([leaking] if leaking else [])
        for finding in found:
            assert all(name in finding["message"] for name in leaking)
            lines = (line.split(": ") for line in finding["fix"].splitlines())
            headers |= {name.replace("-", "_"): value for name, value in lines}
            assert critical() == []


def test_with_no_login_the_headers_still_speak(cachectl):
    with serving(page(**SURROGATE)) as site:
        done = cachectl("edge", site.url, "--fail-on", "critical")
    assert (done.code, "Varnish and Cloudflare would give it to anyone" in done.words) == (1, True)
    with serving(page(Vary="Cookie, User-Agent")) as site:
        (finding,) = cachectl("edge", site.url, "--format", "json").json["findings"]
    assert finding["evidence"]["caches"] == ["Cloudflare", "CloudFront"]
    assert ("Vary" in finding["fix"], "private" in finding["fix"]) == (False, True)


@pytest.mark.parametrize(
    ("headers", "names"),
    [
        (
            {"x_varnish": "5", "via": "1.1 varnish (Varnish/7.1)", "server": "nginx"},
            "Varnish nginx",
        ),
        ({"via": "1.1 varnish", "x_served_by": "cache-lhr7321-LHR"}, "Fastly"),
        ({"cf_ray": "1-LHR"}, "Cloudflare"),
        ({"x_cache": "Miss from cloudfront"}, "CloudFront"),
        ({"server": "gunicorn"}, ""),
    ],
)
def test_which_is_in_front(headers, names):
    assert [cache.name for cache in shown_by(reply(**headers))] == names.split()


def test_it_says_what_the_one_in_front_does(cachectl):
    with serving(page(lambda r: str(r.headers["Cookie"]).encode(), X_Varnish="5")) as site:
        words = cachectl("edge", site.url, "-H", "Cookie: a=1").words
    assert "Varnish is in front, and by default would not" in words


def test_the_docs_give_each_source():
    text = (ROOT / "docs/edge.md").read_text()
    assert all(cache.sources and all(url in text for url in cache.sources) for cache in CACHES)


DIRECTIVES = st.lists(st.sampled_from(WORDS), max_size=4).map(", ".join)
HEADERS = st.fixed_dictionaries(
    {"cache_control": DIRECTIVES},
    optional={
        "surrogate_control": DIRECTIVES,
        "cdn_cache_control": DIRECTIVES,
        "cloudflare_cdn_cache_control": DIRECTIVES,
        "x_accel_expires": st.sampled_from(["0", "60", "off"]),
        "vary": st.sampled_from(["*", "Cookie", "Accept, *", "User-Agent"]),
        "set_cookie": st.just("a=1"),
    },
)


@given(HEADERS, st.sampled_from([None, "cookie", "authorization", "x-key"]))
def test_no_ready_fix_lets_another_cache_share_and_a_leaks_fix_stops_all(headers, login):
    before = reply(**headers)
    trial = login and HeaderTrial([before], "differs", [login], got_304=True)
    for finding in _verdicts(Page("url", [before, before], trial=trial)):
        if isinstance(finding, Finding):
            after = before.after(finding.fix)
            for logins in [(), ("cookie",), ("authorization",)]:
                assert {*sharing(after, *logins)} <= {*sharing(before, *logins)}
            if finding.severity == "critical":
                assert [cache.name for cache in CACHES if cache.copy_of(after)] == []
