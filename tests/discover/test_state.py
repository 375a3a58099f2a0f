"""What shares a row's id and fields, and is no copy of it."""

import json

from tests.discover.support import MEMBERS, ROW, by_template, cache, commands, reasons

EDITED = "to_jsonb(t) || jsonb_build_object('name', name || '!')"
NEWER = f"{EDITED} || jsonb_build_object('updated_at', updated_at + interval '5 min')"


def some(changed, same=ROW):
    return f"CASE WHEN id % 4 = 0 THEN {changed} ELSE {same} END"


def fill_with_state(shop):
    """Returns a word of the doubt that each template must get."""
    shop.sql(MEMBERS)
    cache(shop, "'b:' || id", f"{some(EDITED)} || jsonb_build_object('items', ARRAY[id])")
    cache(shop, "'d:' || id", EDITED)
    cache(shop, "'w:' || id", some(NEWER))
    cache(shop, "'lasting:' || id", some(EDITED), ex=None)
    cache(shop, "'hits:' || id", some("visits + 3", "visits"))
    cache(shop, "'draft:' || id", some(EDITED))
    cache(shop, "'session:' || id", some(EDITED))
    cache(shop, "'seen:' || md5(login) || ':' || id")
    return {
        "b:{id}": "also hold items",
        "d:{id}": "differ from their rows in name",
        "w:{id}": "newer than their rows",
        "lasting:{id}": "never expire",
        "hits:{id}": "all higher",
        "draft:{id}": "the word 'draft'",
        "session:{id}": "the word 'session'",
        "seen:*:{id}": "not a column",
    }


def test_each_gets_a_question_and_none_is_evicted(shop, run):
    expected = fill_with_state(shop)
    cache(shop, "'copy:' || id", some(EDITED))
    found = by_template(run("discover"))
    assert len(commands(found.pop("copy:{id}")["fix"])) == 1
    assert set(found) == set(expected)
    for template, each in found.items():
        assert expected[template] in " ".join(each["doubts"])
        assert (each["copy"], commands(each["fix"]), "?" in each["fix"]) == (False, [], True)
    assert found["b:{id}"]["other_fields"] == ["items"]

    before = set(shop.redis.scan_iter(count=1000))
    report = run("stale", "--evict").json
    gone = before - set(shop.redis.scan_iter(count=1000))
    assert gone == {b"copy:%d" % id for id in range(4, 61, 4)}
    ready = [check["template"] for check in report["checks"] if commands(check["fix"])]
    assert ready == ["copy:{id}"]
    unchecked = {each["pattern"] for each in report["unchecked"]}
    assert unchecked == {"d:*", "w:*", "draft:*", "session:*", "seen:*"}


def test_the_config_answers_the_question(shop, run, tmp_path):
    fill_with_state(shop)
    kinds = {"b:*": "cache", "d:*": "cache", "w:*": "state"}
    entries = (f'[[families]]\npattern = "{p}"\nkind = "{kind}"\n' for p, kind in kinds.items())
    (tmp_path / "cachectl.toml").write_text("".join(entries))
    found = by_template(result := run("discover"))
    assert {t for t, each in found.items() if commands(each["fix"])} == {"b:{id}", "d:{id}"}
    assert "its values were not read" in reasons(result)["w:*"]


def test_a_cache_that_is_wholly_stale_is_known_by_its_older_times(shop, run):
    shop.sql(MEMBERS)
    cache(shop, "'m:' || id", ex=None)
    shop.sql("UPDATE members SET visits = visits - 1, updated_at = updated_at + interval '100 d'")
    report = run("stale").json
    assert (report["stale"], report["stale_share"], len(commands(report["fix"]))) == (60, 1, 1)


def test_a_cache_that_is_mostly_stale_with_no_times_is_measured_and_spared(shop, run):
    shop.sql(MEMBERS)
    cache(shop, "'m:' || id", "name")
    shop.sql("UPDATE members SET name = 'New' || id WHERE id % 4 > 0")
    report = run("stale", "--evict").json
    assert (report["stale"], report["evicted"], commands(report["fix"])) == (45, None, [])


def test_state_that_the_sample_missed_is_not_evicted(shop, run):
    shop.sql(
        MEMBERS + "; INSERT INTO members SELECT n, n, md5(n::text) FROM generate_series(61, 900) n"
    )
    cache(shop, "'m:' || id")
    cache(shop, "'m:' || id", NEWER, where="id = 1")
    cache(shop, "'m:' || id", f"{EDITED} || '{{\"basket\": [1]}}'", where="id = 2")
    cache(shop, "'m:' || id", EDITED, where="id = 3")
    assert by_template(run("discover"))["m:{id}"]["copy"]
    report = run("stale", "--evict").json
    assert (report["evicted"], report["unknown"]) == (1, 2)
    assert [shop.redis.exists(f"m:{id}") for id in (1, 2, 3)] == [1, 1, 0]


def test_a_template_that_would_take_other_keys_along(shop, run):
    shop.sql(MEMBERS + "; UPDATE members SET login = id || '@example.com'")
    cache(shop, "'m/' || login")
    cache(shop, "'m/' || id || '/unsent'", "md5(name)")
    found = by_template(run("discover"))["m/{login}"]
    assert (commands(found["fix"]), "m/*/unsent" in found["doubts"][0]) == ([], True)
    assert run("stale").json["stale"] == 0


def test_names_with_a_version_are_not_called_stale(shop, run):
    shop.sql(MEMBERS)
    versioned = "'members/' || id || '-' || to_char(updated_at, 'YYYYMMDDHH24MISSUS')"
    cache(shop, versioned)
    shop.sql("UPDATE members SET name = 'New', updated_at = now() WHERE id < 9")
    cache(shop, versioned)
    assert list(by_template(run("discover"))) == ["members/{id}-*"]
    result = run("stale")
    assert (result.code, result.json["stale"], result.json["checked_share"]) == (3, 0, 0)


def test_no_value_and_no_secret_is_shown(shop, run):
    shop.sql(MEMBERS)
    for id, login, name in shop.db.execute("SELECT id, login, name FROM members"):
        shop.redis.hset(f"h:{id}", mapping={"name": name, f"friend-{login}": 1, "note": "hush"})
        shop.redis.set(f"for:ann@example.com:m:{id}", json.dumps({"name": name}))
    shop.sql("UPDATE members SET name = 'Name changed' WHERE id = 7")
    found = by_template(run("discover"))
    assert (set(found), found["h:{id}"]["other_fields"]) == (
        {"h:{id}", "for:*:m:{id}"},
        ["note", "<hidden>"],
    )
    for command in ("discover", "stale"):
        for format in ("text", "json", "html", "markdown"):
            shown = run(command, format=format).words
            assert "h:{id}" in shown.replace("\\", "")
            assert not [word for word in ("Name ", "hush", "friend-", "ann@") if word in shown]
