"""The analysis, on streams written by hand."""

import hiredis
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachectl.traffic.result import Signs
from cachectl.traffic.stream import Stream
from cachectl.traffic.tally import TrafficTally

ESCAPES = {92: "\\\\", 34: '\\"', 10: "\\n", 13: "\\r", 9: "\\t", 7: "\\a", 8: "\\b"}


def quoted(argument):
    raw = argument if isinstance(argument, bytes) else str(argument).encode()
    return (
        '"' + "".join(ESCAPES.get(b, chr(b) if 32 <= b < 127 else f"\\x{b:02x}") for b in raw) + '"'
    )


def line(*words, at=1, client="127.0.0.1:1", db=0):
    return f"+{1_800_000_000 + at:.6f} [{db} {client}] {' '.join(map(quoted, words))}\r\n".encode()


def miss(key, *words, **where):
    event = hiredis.pack_command(("message", "__keyevent@0__:keymiss", key))
    return event + line(*(words or ("GET", key)), **where)


def analyse(*lines, exact=True, piece=None, server_misses=None):
    tally = TrafficTally()
    stream = Stream(tally, 0, b"start", b"end", exact=exact, replica=False)
    pieces = [
        miss("a:0"),
        line("ECHO", "start", at=0),
        *lines,
        line("ECHO", "end", at=9),
        miss("a:0"),
    ]
    data = b"".join(pieces)
    for each in [data[at : at + piece] for at in range(0, len(data), piece)] if piece else pieces:
        stream.feed(each)
    stream.finish()
    return {each.family.pattern: each for each in tally.families(9, server_misses)}


def counts(*lines, **options):
    return {p: (f.hits, f.misses) for p, f in analyse(*lines, **options).items() if f.reads}


@given(st.lists(st.tuples(st.binary(max_size=12), st.booleans()), max_size=20), st.integers(1, 90))
def test_any_keys_in_any_pieces(reads, piece):
    keys = [(b"k:" + key, found) for key, found in reads]
    lines = [line("get", key) if found else miss(key) for key, found in keys]
    families = analyse(*lines, piece=piece).values()
    assert sum(f.hits for f in families) == sum(found for _, found in reads)
    assert sum(f.reads for f in families) == len(reads)
    assert {key for f in families for key, _ in f.hottest} <= {key for key, _ in keys}


def test_what_counts_as_a_read():
    assert counts(
        miss("b:1", "MGET", "a:1", "b:1", "a:2"),
        line("hgetall", "h:1", client="[::1]:5"),
        line("GET", "a:3", client="lua"),
        line("GET", "a:4", db=10),
        miss("a:5", "PTTL", "a:5"),
        line("GET", "cachectl:x"),
        line("EXISTS", "e:1"),
        line("GET", "e:1"),
        miss("e:2", "EXISTS", "e:2"),
        line("PING"),
        miss("s:1", "SET", "s:1", "v", "GET"),
        line("SET", "s:2", "get"),
    ) == {"s:*": (0, 1), "a:*": (3, 0), "b:*": (0, 1), "h:*": (1, 0), "e:*": (1, 1)}


def test_signs():
    found = analyse(
        *[miss("hot:1")] * 3,
        *[line("SET", "hot:1", "v")] * 3,
        miss("ghost:1"),
        miss("ghost:2", at=8.5),  # it may yet be filled
        line("GET", "edit:1"),
        line("SETEX", "edit:1", 60, "v"),
        line("SET", "edit:2", "v", "NX"),
        miss("h:1", "HGETALL", "h:1"),
        *[line("HSET", "h:1", "f", "v")] * 2,
        *(miss("n:1"), line("INCR", "n:1"), line("DEL", "n:1", "n:2")),
        *(miss("no:1"), line("SETEX", "no:1", 30, "null"), miss("no:2"), line("SET", "no:2", "")),
        line("GETRANGE", "peeked:1", 0, 2),
    )
    assert {pattern: each.signs for pattern, each in found.items()} == {
        "hot:*": Signs(fills=3, repeated_fills=2),
        "ghost:*": Signs(unfilled_misses=1),
        "edit:*": Signs(overwrites=1, additions=1, stores_if_absent=1),
        "h:*": Signs(fills=1, additions=2),
        "n:*": Signs(changes=1, deletes=2),
        "no:*": Signs(fills=2, not_found_stores=2),
    }


@pytest.mark.parametrize("clock", [b"1800000001.5", b"1800000001.12345", b"1800000001.1234567"])
def test_a_clock_with_any_number_of_decimals(clock):
    lines = (
        each.replace(b"1800000001.000000", clock) for each in (miss("a:1"), line("GET", "a:2"))
    )
    assert counts(*lines, line("SET", "a:1", "v").replace(b"1800000001.000000", clock)) == {
        "a:*": (1, 1)
    }


@pytest.mark.parametrize("exact", [True, False])
def test_the_librarys_leases(exact):
    def step(name, ran=True):
        inside = miss("u:1", "GETRANGE", "u:1", 0, 29, client="lua") + line(
            "SET", "u:1", "x", client="lua"
        )
        return line("EVALSHA", "abc", 1, "u:1", f"cachectl:{name}", "token") + inside * ran

    found = analyse(
        *(miss("u:1"), step("acquire", ran=False), step("acquire")),
        *(line("GET", "u:1"), step("acquire"), step("wait"), step("commit")),
        *(line("GET", "u:1"), step("refresh"), step("commit")),
        exact=exact,
    )["u:*"]
    assert (found.hits, found.misses, found.signs.overwrites) == (1, 2, 0)
    assert found.signs.repeated_fills == 0


def test_an_estimate_takes_a_rewrite_of_a_live_key_for_a_hit():
    cycle = [line("GET", "s:1"), line("SET", "s:1", "v", "EX", 600)]
    assert counts(*cycle * 10, exact=False) == {"s:*": (9, 1)}
    assert counts(*[*cycle, line("DEL", "s:1")] * 10, exact=False) == {"s:*": (0, 10)}


def test_an_estimate_follows_deletes_and_short_ttls():
    refill = [line("LRANGE", "l:1", 0, 9), line("DEL", "l:1"), line("RPUSH", "l:1", "v")]
    counter = [line("GET", "n:1"), line("INCR", "n:1")] * 10
    brief = [
        each
        for at in range(1, 8)
        for each in (
            line("GET", "t:1", at=at),
            line("SET", "t:1", "v", "PX", 300, at=at + 0.1),
            line("GET", "t:1", at=at + 0.2),
        )
    ]
    lines = (*refill, *counter, *brief)
    assert counts(*lines, exact=False) == {"l:*": (0, 1), "n:*": (9, 1), "t:*": (7, 7)}
    assert analyse(*lines, exact=False)["t:*"].signs.repeated_fills == 0


def test_the_servers_total_corrects_an_estimates_guesses():
    def after_read(template, *write):
        keys = [template % number for number in range(10)]
        return [each for k in keys for each in (line("GET", k), line(write[0], k, *write[1:]))]

    rewrites = after_read("sess:%d", "SET", "v") + after_read("page:%d", "SET", "v")
    assert counts(*rewrites, exact=False, server_misses=10) == {
        "sess:*": (10, 0),
        "page:*": (0, 10),
    }
    assert counts(*after_read("a:%d", "DEL"), exact=False, server_misses=4) == {"a:*": (6, 4)}


def test_memory_is_bounded_and_the_hottest_key_is_still_found():
    tally = TrafficTally()
    stream = Stream(tally, 0, b"start", b"end", exact=True, replica=False)
    stream.feed(line("ECHO", "start"))
    template = miss("k:0000000")
    for start in range(0, 250_000, 1000):
        cold = (template.replace(b"k:0000000", b"k:%07d" % n) for n in range(start, start + 1000))
        stream.feed(b"".join(cold) + line("GET", "k:7"))
    assert len(stream._tracker._open) + len(tally.reads) < 135_000
    (family,) = tally.families(1)
    assert (family.reads, family.hottest[0]) == (250_250, (b"k:7", 250))
