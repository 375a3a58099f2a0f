"""Where the user's headers go, and what counts as proof."""

import itertools
import re

import pytest

from tests.edge.test_rules import greeting, page
from tests.web import serving


def ask(cachectl, url, *more):
    return cachectl("edge", url, "-H", "Cookie: ann", "--format", "json", *more)


def rules(done):
    return [each["rule"] for each in done.json["findings"]]


def logins_at(site):
    return [path for path, headers in site.requests if headers["Cookie"]]


def storing(answer):
    """A cache that keeps every response under its URL, and does not say so."""
    kept = {}

    def cached(request):
        if request.headers["If-None-Match"]:
            return answer(request)
        return kept.setdefault(request.path, answer(request))

    return cached


def test_each_login_goes_to_a_new_url_that_is_not_shown(cachectl):
    with serving(page(greeting)) as site:
        done = ask(cachectl, site.url + "/a%2Fb?x=%7E1")
    marks = [re.fullmatch(r"/a%2Fb\?x=%7E1&cachectl=(\w{32})", p)[1] for p in logins_at(site)]
    assert len(marks) == len({*marks}) == 3
    assert not any(mark in done.words for mark in marks)


def signed(request):
    return (403, {}, b"") if "cachectl" in request.path else page(greeting)(request)


RISKY = {
    "ignores an added parameter": page(greeting, X_Cache="HIT"),
    "front ignores an": page(greeting, X_Cache_Status="EXPIRED", Server="nginx"),
    "the cache in front ignores": page(greeting, X_Request_Id="7"),
    "CloudFront is in front": page(greeting, X_Cache="Miss from cloudfront"),
    "an unknown cache": page(greeting, X_Cache="MISS"),
    "it answers 403 once": signed,
}


@pytest.mark.parametrize("reason", RISKY)
def test_where_a_visitor_could_get_the_answer_it_takes_consent(cachectl, reason):
    with serving(RISKY[reason]) as site:
        done = ask(cachectl, site.url)
        assert logins_at(site) == []
        assert any(reason in each["reason"] for each in done.json["unchecked"])
        assert rules(ask(cachectl, site.url, "--yes")) == ["vary-missing"]


@pytest.mark.parametrize("agrees", [True, False])
def test_at_a_terminal_it_asks(cachectl, monkeypatch, agrees):
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("click.confirm", lambda *_, **__: agrees)
    with serving(signed) as site:
        done = ask(cachectl, site.url)
    assert ("only for a test user" in done.words, bool(logins_at(site))) == (True, agrees)


def test_no_ready_line_shares_a_page_that_was_not_tried(cachectl):
    with serving(page(greeting, Cache_Control="max-age=60", X_Cache="HIT")) as site:
        (finding,) = ask(cachectl, site.url).json["findings"]
    assert {line[0] for line in finding["fix"].splitlines()} == {"#"}


def test_a_page_or_a_cookie_that_comes_back_is_critical(cachectl):
    with serving(storing(page(greeting, Cache_Control="private"))) as site:
        done = ask(cachectl, site.url, "--fail-on", "critical")
    assert (done.code, rules(done), done.json["urls"][0]["leak_seen"]) == (1, ["leak-seen"], True)
    renewed = page(Set_Cookie=lambda r: r.headers["Cookie"] and "sid=s3cret")
    with serving(storing(renewed)) as site:
        done = ask(cachectl, site.url)
    assert (rules(done), "gave your cookie" in done.out) == (["leak-seen"], True)
    assert "s3cret" not in done.words


@pytest.mark.parametrize("at", range(4, 12))
def test_a_page_that_changes_meanwhile_is_no_leak(cachectl, at):
    count = itertools.count()
    with serving(page(lambda _: b"old" if next(count) < at else b"new")) as site:
        assert rules(ask(cachectl, site.url)) == []


@pytest.mark.parametrize("servers", [2, 3, 4])
def test_servers_that_take_turns_and_sign_their_pages_are_no_leak(cachectl, servers):
    names = itertools.cycle(range(servers))
    with serving(page(lambda _: b"made by web%d" % next(names))) as site:
        assert rules(ask(cachectl, site.url)) == []


@pytest.mark.parametrize("status", [302, 400, 401])
def test_a_login_that_does_not_work_is_no_pass(cachectl, status):
    with serving(lambda _: (status, {"Cache-Control": "private"}, b"")) as site:
        unchecked = ask(cachectl, site.url).json["unchecked"]
    assert any(f"answers {status} to your headers" in each["reason"] for each in unchecked)


def test_an_expired_login_on_a_public_page_is_no_pass(cachectl):
    with serving(lambda r: (401, {}, b"") if r.headers["Cookie"] else page(ETag=None)(r)) as site:
        done = ask(cachectl, site.url)
    assert (rules(done), len(done.json["unchecked"])) == (["no-validator"], 1)


def test_a_cold_node_does_not_pass_for_a_cache_that_reads_the_query(cachectl):
    said = iter(["MISS", "HIT", "HIT", "HIT", "MISS", "HIT", "HIT"])
    with serving(page(greeting, X_Cache=lambda _: next(said))) as site:
        assert ask(cachectl, site.url).json["urls"][0]["headers_withheld"]
    assert logins_at(site) == []


def test_a_page_that_is_private_for_only_one_of_two_logins(cachectl):
    answer = page(
        lambda r: str(bool(r.headers["Cookie"] or r.headers["X-Key"])).encode(),
        Cache_Control=lambda r: "private" if r.headers["Cookie"] else "max-age=60",
    )
    with serving(answer) as site:
        (finding,) = ask(cachectl, site.url, "-H", "X-Key: 1").json["findings"]
    assert (finding["severity"], "Varnish" in finding["message"]) == ("critical", True)
