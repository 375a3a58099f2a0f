"""Against the library itself."""

import pickle
from pathlib import Path

import pytest
from pybloom_live import BloomFilter, ScalableBloomFilter


def save(bloom, name="names.bloom"):
    with Path(name).open("wb") as file:
        bloom.tofile(file)
    return Path(name)


@pytest.mark.parametrize(("column", "rate"), [("id", 0.01), ("email", 0.2), ("id", 1e-7)])
def test_a_built_file_is_the_one_that_the_library_would_write(shop, column, rate):
    built = shop.build("--column", column, "--error-rate", rate, "--pybloom", "out.bloom")
    theirs = BloomFilter(built["capacity"], rate)
    for value in shop.sql(f"SELECT {column} FROM users"):
        theirs.add(value, skip_check=True)
    assert Path("out.bloom").read_bytes() == save(theirs).read_bytes()
    with Path("out.bloom").open("rb") as file:
        assert (7 if column == "id" else "u7@example.com") in BloomFilter.fromfile(file)
    assert shop.redis.keys() == []
    assert {path.name for path in Path().iterdir()} == {".git", "out.bloom", "names.bloom"}


# Between them, each digest that the library picks, and two rounds of the longest.
@pytest.mark.parametrize(
    ("capacity", "rate"),
    [(300, 0.1), (40_000, 0.04), (40_000, 0.01), (40_000, 1e-3), (40_000, 1e-4), (40_000, 1e-6)],
)
def test_a_loaded_file_gives_the_same_answers(shop, capacity, rate):
    theirs, values = BloomFilter(capacity, rate), [f"né{n}" for n in range(900)]
    for value in values[:300]:
        theirs.add(value)
    assert shop.json("bloom", "load", save(theirs))["name"] == "names"
    shop.json("bloom", "add", "names", values[-1])
    theirs.add(values[-1])
    assert shop.answers(*values, name="names") == [
        "maybe" if v in theirs else "absent" for v in values
    ]


def test_a_loaded_file_can_be_typed_and_verified(shop):
    shop.build("--pybloom", "users.bloom")
    shop.json("bloom", "load", "users.bloom", "--type", "integer")
    assert shop.answers("007", 101) == ["maybe", "absent"]
    assert "Name its rows" in shop.run("bloom", "verify", "users").err
    assert shop.json("bloom", "verify", "users", "--table", "users")["missing"] == 0


def test_a_damaged_file_leaves_the_old_filter(shop):
    theirs, scalable = BloomFilter(2000, 0.01), ScalableBloomFilter()
    for number in range(1500):
        theirs.add(number)
        scalable.add(number)
    good = save(theirs).read_bytes()
    shop.json("bloom", "load", "names.bloom")
    before = shop.health("names").filter
    for content in (
        *(b"", good[:20], good[:-1], good + b"\0", good[:8] + b"\x08" + good[9:], b"\xff" * 99),
        *(good[:1000] + bytes(512) + good[1512:], good[:40] + bytes(len(good) - 40)),
        *(save(scalable).read_bytes(), pickle.dumps(theirs)),
    ):
        Path("names.bloom").write_bytes(content)
        result = shop.run("bloom", "load", "names.bloom")
        assert result.code == 2
        assert "is damaged" in result.err
    assert "cannot read" in shop.run("bloom", "load", "none.bloom").err
    assert shop.health("names").filter == before


def test_what_cannot_be_written_safely_is_refused(shop):
    Path("notes.txt").write_text("mine")
    build = ("bloom", "build", "--table", "users", "--pybloom")
    assert shop.run(*build, "notes.txt").code == 2
    assert Path("notes.txt").read_text() == "mine"
    assert "cannot write" in shop.run(*build, "no/folder.bloom").err
    assert "composite" in shop.run(*build, "x", "--column", "id,email").err
