"""What earlier releases stored still opens. Reports and entries are tested beside their code."""

import json
import shutil

import pytest
from psycopg.types.json import Jsonb

from cachectl.bloom.store import FilterStore
from cachectl.client import BloomGuard, Cache
from cachectl.protocol.address import parse_url
from cachectl.protocol.filters.commands import offsets_of
from cachectl.protocol.filters.layout import FilterKeys
from cachectl.rejitter.journal import JournalServer
from cachectl.sandbox.processes import wait_until
from cachectl.servers.topology import connect
from tests.bloom.support import KEY, STRANGER, Shop
from tests.client.support import CALM
from tests.follow.support import PATIENT, Stepped, cache, cached
from tests.support import ROOT, by_pattern, fill, numbered

SAMPLES = ROOT / "tests/samples"


def test_a_filter(server):
    server.client().set(KEY, (SAMPLES / "filter.bin").read_bytes())
    users, keys = BloomGuard("users", adds_every_id=True), [*map(str, range(1, 101)), str(STRANGER)]
    with Cache(server.url, **CALM) as opened:
        found = opened.get_or_load_many(keys, lambda k: dict.fromkeys(k, 1), 9, guard=users.id)
    assert [key for key in keys if not found[key]] == [str(STRANGER)]


def test_a_counting_filter(server):
    """Of rows 1 to 100. Its follower then deleted row 100, and added row 500."""
    server.client().set(KEY, (SAMPLES / "counting-filter.bin").read_bytes())
    with connect(parse_url(server.url)) as deployment:
        store = FilterStore(deployment, FilterKeys("users"))
        live, ids = store.require(), [b"%d" % id for id in (*range(1, 101), 500)]
        assert store.look_up(live, ids) == [True] * 99 + [False, True]
        store.remove(live, [b"7"], offsets_of)
        assert store.look_up(live, [b"7", b"8"]) == [False, True]


def test_a_journal(server, cachectl, monkeypatch):
    monkeypatch.setattr(JournalServer, "same_as", lambda *_: True)  # its server is long gone
    client, moved_to = server.client(), [4102448314488, 4102448178349, 4102448000245]
    for number, deadline_ms in enumerate(moved_to):
        client.set(f"page:{number}", 1, pxat=deadline_ms)
    shutil.copy(SAMPLES / "rejitter.journal", "journal")
    undone = cachectl("rejitter", "--undo", "journal", "-y", "-u", server.url, "--format", "json")
    assert undone.json["changed"] == 3
    lives = [client.pttl(f"page:{number}") for number in range(3)]
    assert max(lives) - min(lives) < 10_000


def test_a_note_of_given_ttls(server, cachectl):
    client, note = server.client(), json.loads((SAMPLES / "given-ttls.json").read_text())
    fill(client, [*numbered("cart:%d", 50), *numbered("page:%d", 50)], ex=3000)
    since_ms = client.time()[0] * 1000 - note["written_at_ms"]
    client.zadd(note["key"], {name: ms + since_ms for name, ms in note["members"].items()})
    report = cachectl("audit", "-u", server.url, "--format", "json").json
    families = by_pattern(report["keyspace"]["families"])
    assert (families["cart:*"]["kind"], families["page:*"]["kind"]) == ("unknown", "cache")


def test_a_config(server, cachectl):
    assert cachectl("audit", "-u", server.url, "--config", SAMPLES / "config.toml").code == 0


def test_the_first_schema_is_migrated_with_the_rows_in_its_outbox(postgres, server, cachectl):
    with Shop(postgres, server, cachectl) as shop:
        shop.sql((SAMPLES / "follow-install.sql").read_text())
        cache(shop, "user:1", "user:2")
        shop.sql("UPDATE users SET plan = 'pro' WHERE id = 1")
        for command, code in (("run", 3), ("status", 1)):
            refused = shop.run("follow", command)
            assert (refused.code, "run follow install" in refused.words) == (code, True)
        shop.json("follow", "install", "--table", "users", *PATIENT)
        Stepped(shop).settle()
        assert (cached(shop), shop.sql("SELECT version FROM cachectl.state")) == ({"user:2"}, [2])
        assert shop.json("follow", "status")["tables"][0]["evict"] == ["user:{id}"]


def _as_of_this_database(shop, seen):
    """Oids and transaction ids differ each time that a script is run."""
    (oid,) = shop.sql("SELECT 'users'::regclass::oid")
    versions = {
        "outbox": "SELECT oid || '/' || xmin FROM pg_trigger ORDER BY tgname",
        "wal": "SELECT p.oid || '/' || p.xmin || ' ' || r.oid FROM pg_publication p, "
        "pg_publication_rel r",
    }
    (column,) = shop.sql("SELECT xmin FROM pg_attribute WHERE attrelid = %s AND attnum = 1", oid)
    (outbox,) = shop.sql("SELECT pg_relation_filenode('cachectl.outbox')")
    return seen | {
        "files": {oid: oid},
        "columns": dict.fromkeys(seen["columns"], column),
        "triggers": {oid: " ".join(shop.sql(versions[seen["source"]]))},
        "outbox_file": seen["outbox_file"] and outbox,
    }


@pytest.mark.parametrize("source", ["outbox", "wal"])
@pytest.mark.parametrize(
    ("meanwhile", "left"), [("", {"user:2"}), ("ALTER TABLE users ALTER plan TYPE char(4)", set())]
)
def test_the_second_schema_is_followed_as_it_is(
    postgres, server, cachectl, monkeypatch, source, meanwhile, left
):
    monkeypatch.setattr("cachectl.follow.wal.source.PATIENCE_S", 60)
    with Shop(postgres, server, cachectl) as shop:
        shop.sql((SAMPLES / f"follow-install-2-{source}.sql").read_text())
        follower = Stepped(shop)
        wait_until(follower.check, "the follower")
        follower.settle()
        seen = json.loads((SAMPLES / f"follow-seen-2-{source}.json").read_text())
        shop.sql("UPDATE cachectl.followed SET seen = %s", Jsonb(_as_of_this_database(shop, seen)))
        cache(shop, "user:1", "user:2")
        shop.sql(f"UPDATE users SET plan = 'pro' WHERE id = 1; {meanwhile}")
        follower.reconnect()
        assert (bool(follower.settle()), cached(shop)) == (bool(meanwhile), left)
        assert shop.json("follow", "status")["healthy"]
        shop.json("follow", "install", "--table", "users", *PATIENT)
        cache(shop, "user:2")
        assert (follower.settle(), cached(shop)) == ([], {"user:2"})


@pytest.mark.parametrize("script", ["follow-install.sql", "follow-install-2-wal.sql"])
def test_an_earlier_schema_can_be_uninstalled(postgres, server, cachectl, script):
    with Shop(postgres, server, cachectl) as shop:
        shop.sql((SAMPLES / script).read_text())
        assert shop.json("follow", "uninstall", "--table", "users", "-y")["removed"]
        assert shop.sql("SELECT to_regnamespace('cachectl')") == [None]
