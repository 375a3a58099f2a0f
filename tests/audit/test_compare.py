import pytest

from tests.support import ROOT, by_pattern, fill, numbered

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
