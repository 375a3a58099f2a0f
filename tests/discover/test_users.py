"""The commands that use a discovery: stale, init and checklist."""

import io
import tomllib

import pytest

from cachectl.sandbox.processes import wait_until
from tests.discover.support import MEMBERS, cache, commands
from tests.grants import limited_dsn
from tests.support import spawn
from tests.test_monitoring import samples, scraper

BASKET = "to_jsonb(t) || jsonb_build_object('items', ARRAY[id])"


@pytest.fixture(autouse=True)
def members(shop):
    shop.sql(MEMBERS)


def test_stale_says_how_much_of_the_whole_cache_is_wrong(shop, run):
    cache(shop, "'m:' || id")
    cache(shop, "'user:' || id", table="users")
    cache(shop, "'q:' || md5(login)", where="id <= 20")
    cache(shop, "'sess:' || md5(login)", where="id <= 20")
    fresh = run("stale")
    assert (fresh.code, fresh.json["stale_share"], run("stale", "--strict").code) == (0, 0, 1)
    shop.sql("UPDATE members SET name = 'New' WHERE id <= 6; DELETE FROM users WHERE id <= 2")
    result = run("stale")
    report = result.json
    assert (result.code, report["stale"], report["sampled"], report["keys"]) == (1, 8, 160, 200)
    assert (report["stale_share"], report["checked_share"]) == (0.05, 0.8)
    assert {each["pattern"] for each in report["unchecked"]} == {"q:*", "sess:*"}
    installs = [commands(check["fix"])[0][:6] for check in report["checks"]]
    assert installs == [
        ["follow", "install", "--table", "users", "--evict", "user:{id}"],
        ["follow", "install", "--table", "members", "--evict", "m:{id}"],
    ]
    text = run("stale", format="text").words
    assert (
        "80% of 200 keys could be checked, and 10% are state, not cache. Of those checked, 5.0% are"
        in text
    )
    assert run("stale", "--ignore-field", "name").json["stale"] == 2


def test_stale_weighs_each_sample_by_its_family(shop, run):
    cache(shop, "'m:' || id", where="id <= 25")
    cache(shop, "'user:' || id", table="users")
    shop.sql("UPDATE members SET updated_at = updated_at + interval '1 d'")
    report = run("stale", "--sample", 25).json
    assert (report["stale"], report["sampled"], report["stale_share"]) == (25, 50, 0.2)


def test_stale_reads_every_key_of_a_server_that_discovery_sampled(shop, run, monkeypatch):
    monkeypatch.setattr("cachectl.cli.discovering.DEFAULT_SAMPLE", 30)
    cache(shop, "'user:' || id", table="users")
    some, every = run("stale").json, run("stale", "--full").json
    assert [(r["sampled"], r["complete"]) for r in (some, every)] == [(30, False), (100, True)]


def test_stale_gives_no_all_clear_for_what_it_could_not_check(shop, run):
    cache(shop, "'m:' || id", where="id <= 20")
    cache(shop, "'q:' || md5(login)")
    result = run("stale")
    assert (result.code, result.json["checked_share"]) == (3, 0.25)


def test_stale_serves_what_it_discovers(shop):
    cache(shop, "'user:' || id", table="users")
    shop.sql("UPDATE users SET plan = 'paid' WHERE id = 7")
    servers = ("-u", shop.url, "--dsn", shop.dsn)
    process = spawn("stale", *servers, "--serve", 0, "--settle", 0.02, "--yes")
    try:
        scrape = scraper(process)
        wait_until(lambda: "cachectl_stale_ratio{" in scrape(), "the first look")
        found = samples(scrape())
    finally:
        process.kill()
        process.communicate()
    assert found["cachectl_stale_ratio", "user:{id}"] == 0.01
    assert found["cachectl_stale_checked_ratio",] == 1


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_init_writes_the_checks_and_asks_only_what_is_left(shop, run, tmp_path, monkeypatch):
    cache(shop, "'m:' || id", ex=None)
    cache(shop, "'m:' || id || ':notes'", "md5(name)", ex=None)
    cache(shop, "'b:' || id", BASKET)
    monkeypatch.setattr("sys.stdin", Terminal("y\ns\ns\n"))
    result = run("init", consent=())
    assert (result.json["proposed"], result.json["answers"]) == (
        {"m:*": "cache"},
        {"b:*": "state", "m:*:notes": "state"},
    )
    assert "The values look like rows of members. The cached values also hold items" in result.words
    config = tomllib.loads((tmp_path / "cachectl.toml").read_text())
    kinds = [(each["pattern"], each["kind"]) for each in config["families"]]
    assert kinds.index(("m:*:notes", "state")) < kinds.index(("m:*", "cache"))
    assert [each["key"] for each in config["stale_checks"]] == ["m:{id}"]
    shop.sql("UPDATE members SET name = 'New' WHERE id = 7")
    assert [each["key"] for each in run("stale").json["entries"]] == ["m:7"]


def test_init_proposes_a_part_of_a_family_but_no_glob_that_takes_more(shop, run):
    cache(shop, "'k:1:' || id")
    cache(shop, "'k:2:' || id", "md5(name)")
    cache(shop, "'m:' || id")
    cache(shop, "'m:' || id || ':' || id", "md5(name)")
    assert run("init").json["proposed"] == {"k:1:*": "cache"}


def test_init_adds_to_a_config_once(shop, run, tmp_path):
    cache(shop, "'m:' || id")
    (tmp_path / "pyproject.toml").write_text("[tool.cachectl]\ncritical_tables = []\n")
    for added in (["m:{id}"], []):
        assert run("init").json["stale_checks"] == added
    config = tomllib.loads((tmp_path / "pyproject.toml").read_text())["tool"]["cachectl"]
    assert config["families"] == [{"pattern": "m:*", "kind": "cache"}]
    assert len(config["stale_checks"]) == 1


def test_init_does_not_search_the_environments_postgres_unasked(shop, cachectl, monkeypatch):
    cache(shop, "'m:' || id")
    monkeypatch.setenv("DATABASE_URL", shop.dsn)
    result = cachectl("init", "-u", shop.url)
    assert (result.code, "Postgres was not searched" in result.words) == (0, True)


def test_checklist_fails_on_a_family_that_nothing_evicts(shop, run, cachectl, tmp_path):
    def found(**options):
        result = run("checklist", "--gate", "outbox-invalidation", **options)
        (gate,) = result.json["gates"]
        return {
            each["reason"].split()[0]: each["status"]
            for each in gate["evidence"]
            if each["source"] == "discover"
        }, gate

    config = tmp_path / "cachectl.toml"
    config.write_text('critical_tables = ["public.members"]\n')
    for name in ("'m:' || id", "'people/' || id", "'who:' || login"):
        cache(shop, name)
    cache(shop, "'b:' || id", BASKET)
    cache(shop, "'user:' || id", table="users")  # not critical
    # The second names the wrong column, and the third is on the wrong table.
    for table, template in (
        ("members", "m:{id}"),
        ("members", "who:{id}"),
        ("users", "people/{id}"),
    ):
        shop.json("follow", "install", "--table", table, "--evict", template, "-y")
    assert found(consent=())[0] == {}
    verdicts, gate = found()
    assert verdicts == {"people/{id}": "fail", "who:{login}": "fail", "b:{id}": "unknown"}
    assert "people/{id} caches public.members, and nothing evicts it" in gate["reason"]

    installs = [words for words in commands(gate["fix"]) if "people/{id}" in words]
    assert [cachectl(*words, "--yes").code for words in installs] == [0]
    with config.open("a") as file:
        file.write('[[families]]\npattern = "who:*"\nno_evict_reason = "A minute is fine"\n')
    assert found()[0] == {"b:{id}": "unknown"}
    blind = found(dsn=limited_dsn(shop, "follow status"))[1]["evidence"]
    assert "in members, this role may not read it" in str(blind)
