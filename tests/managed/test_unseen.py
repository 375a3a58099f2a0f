"""Where most of a thing was not seen, the first line and the exit code say so."""

from cachectl.protocol.filters.commands import milliseconds
from tests.edge.test_rules import page
from tests.follow.support import install
from tests.managed.services import stand_in
from tests.web import serving


def test_edge_behind_a_wall(cachectl):
    def answer(request):
        return page()(request) if request.path == "/open" else (403, {}, b"")

    with serving(answer) as site:
        urls = [site.url + path for path in ("/open", "/a", "/b")]
        most = cachectl("edge", *urls, "--fail-on", "warning")
        ungated = cachectl("edge", *urls)
        half = cachectl("edge", *urls[:2], "--fail-on", "warning")
    assert (most.code, ungated.code, half.code) == (3, 3, 0)
    assert most.words.index("2 of 3 pages could not be seen") < most.words.index("no problems")


def test_verifying_no_rows(shop):
    shop.build()
    shop.sql("DELETE FROM users")
    result = shop.run("bloom", "verify", "users")
    assert (result.code, result.out.startswith("Nothing was verified")) == (3, True)


def test_a_sweep_that_cannot_run(shop):
    shop.url = shop.enter_context(stand_in(shop.server, "Envoy")).url
    install(shop, "--evict", "user:{id}", "--sweep")
    result = shop.run("follow", "status")
    assert (result.code, result.out.startswith("Unhealthy")) == (1, True)
    assert "a scan, but the scan cannot run" in result.words


def test_envoys_clock():
    assert milliseconds([b"1798869725", b"1798869725386486"]) == 1_798_869_725_386
    assert milliseconds([b"1798869725", b"386486"]) == 1_798_869_725_386
