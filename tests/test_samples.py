"""What the first release stored still opens. Reports and entries are tested beside their code."""

import json
import shutil

from cachectl.client import BloomGuard, Cache
from cachectl.rejitter.journal import JournalServer
from tests.bloom.support import KEY, STRANGER, Shop
from tests.client.support import CALM
from tests.follow.support import Stepped, cache, cached, install
from tests.support import ROOT, by_pattern, fill, numbered

SAMPLES = ROOT / "tests/samples"


def test_a_filter(server):
    server.client().set(KEY, (SAMPLES / "filter.bin").read_bytes())
    users, keys = BloomGuard("users", adds_every_id=True), [*map(str, range(1, 101)), str(STRANGER)]
    with Cache(server.url, **CALM) as opened:
        found = opened.get_or_load_many(keys, lambda k: dict.fromkeys(k, 1), 9, guard=users.id)
    assert [key for key in keys if not found[key]] == [str(STRANGER)]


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


def test_an_outbox_with_rows_in_it(postgres, server, cachectl):
    with Shop(postgres, server, cachectl) as shop:
        shop.sql((SAMPLES / "follow-install.sql").read_text())
        follower = Stepped(shop)
        for step in (lambda: None, lambda: install(shop, "--ignore-column", "email")):
            cache(shop, "user:1", "user:2")
            shop.sql("UPDATE users SET plan = plan || '!' WHERE id = 1")
            step()
            follower.settle()
            assert cached(shop) == {"user:2"}
        assert shop.sql("SELECT version FROM cachectl.state") == [2]
        assert shop.json("follow", "status")["healthy"]


def test_the_first_schema_can_be_uninstalled(postgres, server, cachectl):
    with Shop(postgres, server, cachectl) as shop:
        shop.sql((SAMPLES / "follow-install.sql").read_text())
        assert shop.json("follow", "uninstall", "--table", "users", "-y")["removed"]
        assert shop.sql("SELECT to_regnamespace('cachectl')") == [None]
