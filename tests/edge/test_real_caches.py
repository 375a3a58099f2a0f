"""Generated pages, through stock Varnish and nginx. What they hand to a stranger is the truth."""

import random
import re
import time
from dataclasses import dataclass, field
from email.utils import formatdate
from urllib.parse import urlsplit

import pytest

from tests.web import caching, nginx, serving, varnish, visit

pytestmark = pytest.mark.system

SEED, PAGES = 1, 600
LOGINS = {"Cookie": "sid=ann", "Authorization": "Bearer ann", "X-Api-Key": "ann"}
SECRET = b"the orders of ann"
SOON = time.time() + 86_400
# The chance that a page has each header, and its values. A list is several lines.
HEADERS = {
    "Cache-Control": (
        0.85,
        [
            *("private", "no-store", "no-cache", "private, no-store", "PRIVATE", "public"),
            *("private, max-age=300", "max-age=0, private, must-revalidate", "max-age=0"),
            *("max-age=300", "public, max-age=300", "s-maxage=300", "max-age=0, s-maxage=300"),
            *("s-maxage=0, max-age=300", "max-age=300, must-revalidate", "must-revalidate"),
            *("max-age=0, stale-while-revalidate=300", "no-cache, max-age=300", "max-age=-1"),
            *("public; max-age=300", "public; max-age=0", 'max-age="300"', "max-age=5m"),
            *("max-age = 300", "max-age", 'private="Set-Cookie", max-age=300', "Max-Age=300"),
            *(["max-age=300", "private"], ["public", "max-age=300"], "max-age=0, max-age=300"),
        ],
    ),
    "Expires": (
        0.25,
        [
            *("0", "-1", formatdate(0, usegmt=True), "Thu, 19 Nov 1981 08:52:00 GMT"),
            *("Mon, 26 Jul 1997 05:00:00 GMT", formatdate(SOON, usegmt=True), formatdate(SOON)),
        ],
    ),
    "Surrogate-Control": (0.2, ["max-age=3600", "no-store", 'content="ESI/1.0"', "max-age=0"]),
    "X-Accel-Expires": (0.15, ["3600", "0", f"@{int(SOON)}", "@1", "off"]),
    "CDN-Cache-Control": (0.08, ["max-age=3600", "no-store"]),
    "Cloudflare-CDN-Cache-Control": (0.05, ["max-age=3600", "no-store"]),
    "Vary": (
        0.4,
        ["{}", "{}", "Accept-Encoding", "*", "Accept, *", "Accept, {}", ["{}", "Accept"], "Cookie"],
    ),
    "Set-Cookie": (0.1, ["seen=1"]),
    "Pragma": (0.1, ["no-cache"]),
    "Last-Modified": (0.15, ["Sun, 01 Mar 2020 12:00:00 GMT"]),
}


@dataclass
class Case:
    login: str
    status: int
    headers: dict
    for_strangers: int
    fix: dict = field(default_factory=dict)

    @property
    def is_plainly_private(self):
        words = ", ".join(self.headers.get("Cache-Control", ())).lower().split(", ")
        outranked = any(re.search("Surrogate|Accel|CDN", name) for name in self.headers)
        return bool({"private", "no-store"} & {*words}) and not outranked

    def answer(self, request):
        headers = self.headers | self.fix
        if request.headers[self.login]:
            return self.status, headers, SECRET
        return self.for_strangers, headers if self.for_strangers == 200 else {}, b"log in"


def generate(rng):
    login, headers = rng.choice(list(LOGINS)), {}
    for name in rng.sample(list(HEADERS), len(HEADERS)):  # nginx can depend on their order
        chance, values = HEADERS[name]
        if rng.random() < chance:
            value = rng.choice(values)
            lines = value if isinstance(value, list) else [value]
            headers[name] = [line.format(login) for line in lines]
    status = rng.choice([200] * 12 + [203, 302, 404, 403])
    return Case(login, status, headers, rng.choice([200, 401, 302]))


def judged(cachectl, url, cases):
    """The critical finding about each page that has one."""
    found = {}
    for login, value in LOGINS.items():
        urls = [f"{url}/{n}" for n, case in enumerate(cases) if case.login == login]
        for start in range(0, len(urls), 100):
            words = (*urls[start : start + 100], "-H", f"{login}: {value}", "--format", "json")
            for finding in cachectl("edge", *words).json["findings"]:
                if finding["severity"] == "critical":
                    found[int(finding["url"].rpartition("/")[2])] = finding  # the leak's is last
    return found


def leaks(front, cases, turn):
    def stranger_gets_it(url, login):
        assert visit(url, {login: LOGINS[login]})[1] == SECRET
        return visit(url)[1] == SECRET

    return {n for n, c in enumerate(cases) if stranger_gets_it(f"{front}/{n}?{turn}", c.login)}


@pytest.fixture
def world(sandbox, tmp_path):
    rng = random.Random(SEED)
    cases = [generate(rng) for _ in range(PAGES)]
    with serving(lambda r: cases[int(urlsplit(r.path).path[1:] or 0)].answer(r)) as site:
        fronts = {
            "Varnish": varnish(sandbox, site.url),
            "nginx": nginx(sandbox, tmp_path, caching(site.url)),
        }
        yield cases, site, fronts


def test_each_leak_is_foreseen_and_its_fix_ends_it(cachectl, world, capsys):
    cases, site, fronts = world
    found = judged(cachectl, site.url, cases)
    leaked = {name: leaks(front, cases, "before") for name, front in fronts.items()}
    for n, finding in found.items():
        cases[n].fix = dict(line.split(": ") for line in finding["fix"].splitlines())
    still = {name: leaks(front, cases, "after") for name, front in fronts.items()}
    assert judged(cachectl, site.url, cases) == {}
    assert still == {"Varnish": set(), "nginx": set()}
    private = {n for n, case in enumerate(cases) if case.is_plainly_private}
    assert (len(private) > PAGES / 20, private & found.keys()) == (True, set())
    figures = [
        f"{len(found)} of {PAGES} pages are critical, and none of {len(private)} private ones"
    ]
    for name, truth in leaked.items():
        blamed = {n for n, finding in found.items() if name in finding["evidence"]["caches"]}
        assert [cases[n] for n in truth - blamed] == []
        assert len(truth) > PAGES / 20
        # Most of these are pages that nginx stores from 1.23 on, and not before.
        assert len(blamed - truth) <= len(blamed) / 5, [cases[n] for n in blamed - truth]
        figures.append(f"{name} leaked {len(truth)}, and was named for {len(blamed - truth)} more")
    figures.append(f"{len(found.keys() - set().union(*leaked.values()))} leaked through neither")
    with capsys.disabled():
        print("\n" + "; ".join(figures))  # noqa: T201 (docs/edge.md quotes them)


def test_through_a_cache_each_leak_is_seen_and_none_is_caused(cachectl, world):
    cases, _, fronts = world
    cases = cases[:200]
    for front in fronts.values():
        found = judged(cachectl, front, cases)
        assert [n for n in range(len(cases)) if visit(f"{front}/{n}")[1] == SECRET] == []
        seen = {n for n, finding in found.items() if finding["rule"] == "leak-seen"}
        assert seen == leaks(front, cases, "truth") != set()


def account(request):
    """Strangers get 401, which no cache stores."""
    if request.path.partition("?")[0] == "/":
        return 200, {"Cache-Control": "max-age=300"}, b"home"
    if request.headers["Authorization"]:
        return 200, {"Cache-Control": "max-age=300"}, SECRET
    return 401, {}, b"log in"


def ask(cachectl, url, *more, login="Authorization"):
    return cachectl("edge", url, "-H", f"{login}: {LOGINS[login]}", "--format", "json", *more).json


def logins_at(site):
    return [path for path, headers in site.requests if any(map(headers.get, LOGINS))]


def test_a_stock_nginx_that_says_nothing(cachectl, sandbox, tmp_path):
    with serving(account) as site:
        server = f"location / {{ proxy_pass {site.url}; proxy_cache pages; }}"
        url = nginx(sandbox, tmp_path, server) + "/me"
        (finding,) = ask(cachectl, url)["findings"]
        assert visit(url) == (401, b"log in")
    assert (finding["rule"], "through nginx" in finding["message"]) == ("leak-seen", True)
    assert "X-Accel-Expires: 0" in finding["fix"]  # nginx would not have shown it


def test_a_key_without_the_query_is_found_on_the_home_page(cachectl, sandbox, tmp_path):
    with serving(account) as site:
        url = nginx(sandbox, tmp_path, caching(site.url, "proxy_cache_key $uri;")) + "/me"
        assert "home page" in ask(cachectl, url)["urls"][0]["headers_withheld"]
        assert (logins_at(site), visit(url)[0]) == ([], 401)
        (finding,) = ask(cachectl, url, "--yes")["findings"]
    assert (len(logins_at(site)), "purge it now" in finding["message"]) == (1, True)


def test_a_varnish_that_drops_the_query_gets_no_login(cachectl, sandbox):
    drop = 'sub vcl_recv { set req.url = regsub(req.url, "[?].*", ""); }'
    with serving(account) as site:
        told = ask(cachectl, varnish(sandbox, site.url, drop), login="X-Api-Key")
    assert (logins_at(site), told["urls"][0]["front"]) == ([], ["Varnish"])
    assert "ignores an added parameter" in told["urls"][0]["headers_withheld"]


def test_a_forced_lifetime_is_seen_whatever_the_headers_say(cachectl, sandbox, tmp_path):
    def private(request):
        body = SECRET if request.headers["Cookie"] else b"log in"
        return 200, {"Cache-Control": "private, no-store"}, body

    with serving(private) as site:
        forced = "proxy_ignore_headers Cache-Control; proxy_cache_valid 200 5m;"
        url = nginx(sandbox, tmp_path, caching(site.url, forced))
        (finding,) = ask(cachectl, url, login="Cookie")["findings"]
        assert visit(url)[1] == b"log in"
    assert (finding["rule"], "forced lifetime" in finding["advice"]) == ("leak-seen", True)
