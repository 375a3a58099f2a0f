import itertools
import json
import ssl
import time
from xml.etree import ElementTree

import pytest

from cachectl.client import Cache
from cachectl.sandbox.processes import free_port, wait_until
from tests.edge.test_rules import GOOD, greeting, page
from tests.web import caching, nginx, serving


def edge(cachectl, *words):
    return cachectl("edge", *words, "--format", "json")


def rules(done):
    return [each["rule"] for each in done.json["findings"]]


@pytest.mark.system
def test_behind_a_real_nginx(cachectl, sandbox, tmp_path):
    pages = {"/good": page(), "/own": page(Cache_Control="private"), "/me": page(greeting)}
    pages["/cookie"] = page(Set_Cookie=lambda _: f"sid={time.time()}")
    with serving(
        lambda request: pages.get(request.path.partition("?")[0], page())(request)
    ) as site:
        front = nginx(sandbox, tmp_path, caching(site.url, "proxy_ignore_headers Set-Cookie;"))
        done = edge(cachectl, *(front + path for path in pages), "-H", "Cookie: user=ann")
        direct = edge(cachectl, site.url + "/good")
    told = [(u["cacheable"], u["fresh_seconds"], u["from_cache"]) for u in done.json["urls"]]
    assert told == [(True, 60, True), (False, 0, False), (True, 60, True), (True, 60, True)]
    assert (rules(direct), direct.json["urls"][0]["from_cache"]) == ([], None)
    assert rules(done) == ["cookie-in-shared-cache", "leak-seen", "leak-seen", "uncacheable"]
    assert "gave the same one to a second request" in done.json["findings"][0]["message"]
    assert [h["Cookie"] for path, h in site.requests if path == "/me"] == [None]


@pytest.mark.system
def test_files_that_nginx_serves_and_compresses(cachectl, sandbox, tmp_path):
    (tmp_path / "index.html").write_text("<p>words</p>" * 100)
    server = f'root {tmp_path}; gzip on; add_header Cache-Control "{GOOD}";'
    assert rules(edge(cachectl, nginx(sandbox, tmp_path, server))) == ["vary-missing"]
    quiet = cachectl("edge", nginx(sandbox, tmp_path, server + "gzip_vary on;"))
    assert (quiet.code, "No problems found.\n" in quiet.out) == (0, True)


def test_no_redirect_is_followed_and_no_proxy_is_used(cachectl, monkeypatch):
    with serving(page()) as other:
        monkeypatch.setenv("http_proxy", other.url)
        away = {"Location": other.url + "/in?token=s3cret"}
        with serving(lambda _: (302, away, b"s3cret")) as site:
            done = edge(
                cachectl, site.url.replace("//", "//m%3Ae:s3cret%E2%82%AC@"), "-H", "X-Key: s3cret"
            )
    assert (other.requests, rules(done), "s3cret" in done.words) == ([], [], False)
    assert done.json["urls"][0]["redirect"] == other.url + "/in?token=<hidden>"
    assert len(done.json["unchecked"]) == 5
    logins = {(path == "/", headers["Authorization"]) for path, headers in site.requests}
    assert logins == {(True, None), (False, None), (False, "Basic bTplOnMzY3JldOKCrA==")}


def test_time_and_bytes_are_bounded(cachectl):
    def answer(request):
        time.sleep(5 * request.path.startswith("/frozen"))
        drip = (time.sleep(0.1) or b"." for _ in itertools.count())
        body = drip if request.path.startswith("/drip") else itertools.repeat(b"word " * 10_000)
        return 200, {"Cache-Control": GOOD}, body

    with serving(answer) as site:
        urls = [f"{site.url}/{path}" for path in ("flood", "drip", "frozen")]
        urls.append(f"http://127.0.0.1:{free_port()}")
        done = edge(cachectl, *urls, "--timeout", 0.5, "-H", "Cookie: a=1")
    errors = [each["error"] for each in done.json["urls"]]
    assert errors == [None, None, "no answer in time", "no connection (connection refused)"]
    assert (done.code, set(rules(done))) == (3, {"no-validator"})
    assert sum("only the start" in each["reason"] for each in done.json["unchecked"]) == 2


def test_certificates_are_checked(cachectl, sandbox):
    made, tls = sandbox.certificates, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(made.cert, made.key)
    with serving(page(), tls) as site:
        assert "certificate is not trusted" in edge(cachectl, site.url).err
        assert edge(cachectl, site.url, "--cacert", made.ca).code == 0
        assert edge(cachectl, site.url, "--insecure").code == 0


def test_headers_from_a_file(cachectl, tmp_path):
    (tmp_path / "h").write_bytes(b"\xef\xbb\xbfhost: shop.example\r\n\r\nCOOKIE:a=1 \r\n")
    with serving(page()) as site:
        assert edge(cachectl, site.url, "-H", "@h").code == 0
    sent = {(headers["Host"], headers["Cookie"]) for _, headers in site.requests}
    assert sent == {("shop.example", None), ("shop.example", "a=1")}


@pytest.mark.parametrize("command", [["edge"], ["stampede-test", "--yes", "--http"]], ids=str)
@pytest.mark.parametrize(
    "typed",
    [
        "--header Cookie: sid=s3cret",
        "--header=Cookie: s3cret",
        "-HCookie:a=1 b=s3cret",
        "-H Authorization: Bearer s3cret",
        "-H Authorization:Bearer s3cret",
        "-H X-Key: --s3cret",
        "-H Cookie sid=s3cret",
        "-H Referer: {}/s3cret",
    ],
)
def test_a_header_without_quotes_is_not_shown(cachectl, command, typed):
    with serving(page()) as site:
        done = cachectl(*command, site.url, *typed.format(site.url).split())
    assert (done.code, "s3cret" in done.words, site.requests) == (2, False, [])
    assert "'Name: value'" in done.err


def test_a_mistyped_option_beside_a_header_still_gets_a_hint(cachectl):
    assert "Did you mean --format?" in cachectl("edge", "-H", "A: 1", "--fromat", "json").err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "give a URL"),
        (["shop.example/page"], "is not a URL"),
        (["ftp://u:s3cret@127.0.0.1/"], "is not a URL"),
        (["http://u:s3cret/x@127.0.0.1/"], "is not a URL"),
        (["{}", "-H", "Bearer s3cret"], "header 1 is not"),
        (["{}", "-H", "A: s3cret\r\nB: 1"], "header 1 is not"),
        (["{}", "-H", "X-HTTP-Method-Override: DELETE"], "plain GET"),
        (["{}", "-H", "@absent"], "No such file"),
        (["{}", "--cacert", "absent"], "cannot read a certificate"),
        ([f"{{}}/{n}" for n in range(101)], "at most 100"),
    ],
)
def test_bad_input_sends_nothing(cachectl, words, said):
    with serving(page()) as site:
        done = cachectl("edge", *(word.format(site.url) for word in words))
    assert (done.code, said in done.err, "s3cret" in done.err, site.requests) == (
        2,
        True,
        False,
        [],
    )


WAIVER = '[[waivers]]\nrule = "{}"\n{}\nreason = "known"\nuntil = 2999-01-01\n'


def test_waivers_formats_and_explain(cachectl, tmp_path):
    with serving(page(Cache_Control="private")) as site:
        urls = [f"{site.url}/account/a?token=s3cret", f"{site.url}/shop"]
        config = f"edge_urls = {json.dumps(urls)}\n" + WAIVER.format("big-key", "")
        (tmp_path / "cachectl.toml").write_text(
            config + WAIVER.format("uncacheable", f'url = "{site.url}/account/*"')
        )
        done = edge(cachectl, "--fail-on", "warning")
        assert ([each["url"] for each in done.json["findings"]], done.code) == ([urls[1]], 1)
        assert [each["status"] for each in done.json["waivers"]] == ["used"]
        texts = {
            name: cachectl("edge", "--format", name).out
            for name in ("text", "markdown", "html", "junit", "github", "sarif")
        }
    assert all("/shop" in text and "s3cret" not in text for text in texts.values())
    assert ElementTree.fromstring(texts["junit"])[0].get("failures") == "1"
    assert "one session" in cachectl("explain", "cookie-in-shared-cache").words
    (tmp_path / "cachectl.toml").write_text(WAIVER.format("uncacheable", 'family = "a"'))
    assert "have no 'family'" in cachectl("explain").err


def test_the_checklist_counts_them(cachectl, server, tmp_path):
    def status(answer):
        with serving(answer) as site:
            (tmp_path / "cachectl.toml").write_text(f'edge_urls = ["{site.url}"]')
            gates = cachectl("checklist", "-u", server.url, "--format", "json").json["gates"]
        assert len(gates) == 12
        return next(gate["status"] for gate in gates if gate["id"] == "tier-coherence")

    assert (status(page()), status(page(Set_Cookie="a=1"))) == ("unknown", "fail")
    with Cache(server.url, publish_interval=0.1) as cache:
        cache.get_or_load("a:1", lambda: 1, 60)
        wait_until(lambda: server.client().exists("cachectl:clients"), "a report")
        assert (status(page()), status(page(Vary="*"))) == ("pass", "warn")
