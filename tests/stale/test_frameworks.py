"""`stale` on what frameworks store, and on what it cannot read."""

import json
import pickle

import pytest

from cachectl.report.exporter import metrics_text
from cachectl.stale.inspection import Staleness
from cachectl.stale.metrics import StaleMetrics
from tests.stale.test_command import QUERY, USERS, cache_users
from tests.test_monitoring import samples
from tests.values.samples import SAMPLES, SCHEMA, STRINGS

JAVA = b"\xac\xed\0\x05sr\0\x04User"
NAMES = sorted({key.partition(":")[0] for key in SAMPLES})


def query_for(name):
    part = name.rpartition(".")[2]
    if part == "list":
        return "SELECT * FROM products WHERE $1::int > 0"
    return f"SELECT {part if part in ('name', 'stock') else '*'} FROM products WHERE id = $1"


def test_a_wrong_number_and_a_wrong_text_are_found_in_every_sample(shop, stale, tmp_path):
    shop.sql(SCHEMA)
    for key, value in SAMPLES.items():
        shop.redis.hset(key, mapping=value) if isinstance(value, dict) else shop.redis.set(
            key, value
        )
    checks = (f'[[stale_checks]]\nkey = "{n}:{{id}}"\nquery = "{query_for(n)}"\n' for n in NAMES)
    (tmp_path / "cachectl.toml").write_text("".join(checks))
    fresh = stale("--strict", "--max-load", 100)
    doubts = {
        c["template"]: c["unknown_reasons"] | c["uncompared_fields"] for c in fresh.json["checks"]
    }
    assert ({t: why for t, why in doubts.items() if why}, fresh.json["entries"]) == ({}, [])
    assert (fresh.code, fresh.json["sampled"]) == (0, len(SAMPLES))

    shop.sql("UPDATE products SET stock = 301, name = 'Crème brûlée Torch' WHERE id = 1")
    report = stale("--max-load", 100, "--settle", 0.01, "--reveal-keys").json
    expected = {}
    for name in NAMES:
        part = name.rpartition(".")[2]
        fields = [part] if part in ("name", "stock") else ["name", "stock"]
        expected |= {f"{name}:{id}": fields for id in ((1, 2) if part == "list" else (1,))}
    assert {each["key"]: sorted(each["fields"]) for each in report["entries"]} == expected


def test_a_rails_entry_of_an_older_version_is_not_called_stale(shop, stale):
    shop.sql(SCHEMA + "; UPDATE products SET stock = 1, updated_at = now()")
    shop.redis.mset({"p:1": STRINGS["rails-model-versioned:1"], "p:2": STRINGS["rails-model:2"]})
    report = stale("--key", "p:{id}", "--query", query_for("p")).json
    assert [each["key"] for each in report["entries"]] == ["p:2"]
    assert "version is older" in str(report["unknown_reasons"])


def test_a_few_entries_do_not_speak_for_many_that_were_not_read(shop, stale):
    shop.redis.mset({f"user:{id}": JAVA for id in range(1, 101)})
    shop.redis.mset({f"user:{id}": "null" for id in range(201, 209)})
    done = stale(*USERS, format="text")
    assert "user:{id} 100 of 108 entries could not be compared" in done.words
    assert (done.code, "Java serialization" in done.words, "None of 8" in done.words) == (
        3,
        True,
        False,
    )
    report = stale(*USERS).json
    assert (report["stale_share"], report["interval"], report["mostly_unknown"]) == (
        None,
        None,
        True,
    )
    shop.redis.set("cart:1:items", 1)
    assert [stale("--key", key, "--query", QUERY).code for key in ("cart:{id}", "no:{id}")] == [
        3,
        0,
    ]


def test_no_ratio_is_exported_for_what_was_mostly_not_read():
    metrics, outcome = StaleMetrics([]), Staleness("a:{id}", "a:*", sampled=108)
    metrics.latest["a"] = outcome
    assert samples(metrics_text(metrics))["cachectl_stale_ratio", "a"] == 0
    outcome.unknown["it is binary"] = 100
    assert "cachectl_stale_ratio{" not in metrics_text(metrics)
    assert samples(metrics_text(metrics))["cachectl_stale_unknown", "a"] == 100


def test_a_field_that_cannot_be_read_leaves_out_only_itself(shop, stale):
    for id in range(1, 11):
        user = {"id": id, "email": range(3), "plan": "free"}
        shop.redis.set(f"user:{id}", pickle.dumps(user))
    done = stale(*USERS, format="text")
    assert (done.code, stale(*USERS, "--strict").code) == (0, 1)
    assert "None of 10 entries is stale. These fields could not be compared: email" in done.words
    shop.sql("UPDATE users SET plan = 'pro' WHERE id = 1")
    report = stale(*USERS).json
    assert (report["stale"], report["unknown"], report["uncompared_fields"]) == (
        1,
        0,
        {"email": 10},
    )


@pytest.mark.parametrize("value", [{"String": "", "Valid": False}, {"value": None}])
def test_evict_spares_other_spellings_of_null(shop, stale, value):
    shop.sql("UPDATE users SET email = NULL WHERE id = 1")
    shop.redis.mset({"mail:1": json.dumps(value), "mail:2": json.dumps(value)})
    stale("--key", "mail:{id}", "--query", "SELECT email FROM users WHERE id = $1", "--evict")
    assert shop.redis.keys("mail:*") == [b"mail:1"]


def test_following_is_not_advised_twice(shop, stale):
    cache_users(shop)
    shop.sql("UPDATE users SET plan = 'pro' WHERE id = 1")
    shop.json("follow", "install", "--table", "users", "--evict", "user:{id}:cart", "-y")
    assert "follow install" in stale(*USERS).json["fix"]
    shop.json("follow", "install", "--table", "users", "--evict", "user:{id}", "-y")
    text = stale(*USERS, format="text").words
    assert (
        "follow install" in text,
        "already set up to evict" in text,
        "follow status" in text,
    ) == (
        False,
        True,
        True,
    )
