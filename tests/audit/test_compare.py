import pytest

from cachectl.audit.drift import _ttl_differs
from tests.support import ROOT, by_pattern, fill, numbered
from tests.traffic.load import Load

SAMPLE = (ROOT / "tests/samples/audit-report.json").read_text()


@pytest.fixture
def audit(server, cachectl):
    return lambda *options: cachectl("audit", "-u", server.url, *options)


def named(findings):
    return [(finding["rule"], finding["family"]) for finding in findings]


def test_new_and_resolved_findings_and_growth(server, audit, tmp_path):
    client = server.client()
    fill(client, ["lock:1", *numbered("leak:%d", 10)])
    audit("--format", "json", "-o", "old.json")
    client.delete("lock:1")
    fill(client, [*numbered("leak:%d", 500), "fresh:1"])
    changes = audit("--compare", "old.json", "--format", "json").json["comparison"]
    assert named(changes["new"]) == [("missing-ttl", "fresh:*")]
    assert named(changes["resolved"]) == [("lock-without-ttl", "lock:*")]
    assert [family["pattern"] for family in changes["families"]] == ["leak:*", "fresh:*", "lock:*"]
    assert by_pattern(changes["families"])["leak:*"]["keys_before"] == 10
    assert "leak:* 10 500 +490 +" in audit("--compare", "old.json").words

    # As PowerShell's > saves it. A sample cannot show that a lock is gone.
    (tmp_path / "old.json").write_text(
        (tmp_path / "old.json").read_text(), "utf-16", newline="\r\n"
    )
    changes = audit("--compare", "old.json", "--sample", 50, "--format", "json").json["comparison"]
    assert (changes["resolved"], named(changes["unknown"])) == (
        [],
        [("lock-without-ttl", "lock:*")],
    )
    assert by_pattern(changes["families"])["lock:*"]["within_error"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ("Redis 8 at", "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ('{"schema": 2}', "newer schema"),
        ('{"schema": 1, "gates": []}', "not a saved audit"),
        (SAMPLE.replace('"bytes": ', f'"bytes": {10**400}'), "not a saved audit"),
        (SAMPLE.replace("+00:00", ""), "not a saved audit"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_audit(audit, tmp_path, content, message):
    if content:
        (tmp_path / "old.json").write_text(content)
    result = audit("--compare", "old.json")
    assert (result.code, result.out, message in result.err) == (2, "", True)


def test_changed_ttls_sizes_and_hit_rates(server, audit):
    client = server.client()

    def deploy(ttl, size, present, **more):
        fill(client, numbered("same:%d", 50), "v" * 100, ex=3000)
        fill(client, numbered("page:%d", 50), "v" * size, ex=ttl)
        fill(client, numbered("user:%d", 50), **more)
        keys = [f"page:{n if n < present else 100 + n}" for n in range(10)]
        return Load(lambda: client.mget(keys), least_steps=50)

    observing = ("--observe", 0.5, "-y", "--format", "json")
    with deploy(3600, 100, 9, ex=600):
        audit(*observing, "-o", "old.json")
    with deploy(60, 2000, 4):
        changes = audit(*observing, "--compare", "old.json").json["comparison"]["changes"]
    found = {(each["family"], each["measure"]): (each["before"], each["now"]) for each in changes}
    assert found.pop(("page:*", "ttl_seconds")) == pytest.approx((3600, 60), abs=20)
    assert found.pop(("page:*", "hit_rate")) == pytest.approx((0.9, 0.4), abs=0.02)
    assert found.pop(("user:*", "without_ttl")) == (0, 1)
    assert found.pop(("page:*", "bytes_per_key"))[1] > 2000
    assert found.keys() - {("user:*", "bytes_per_key")} <= {(None, "hit_rate")}
    assert "page:* Longest TTL" in audit("--compare", "old.json").words


@pytest.mark.parametrize(
    ("was", "now", "passed", "differs"),
    [
        (3600, 3000, 600, False),
        (3600, 3500, 86_400, False),
        (3600, 300, 86_400, True),
        (60, 600, 9, True),
    ],
)
def test_a_ttl_that_only_ran_down_has_not_changed(was, now, passed, differs):
    assert _ttl_differs(was, now, passed, was) == differs
