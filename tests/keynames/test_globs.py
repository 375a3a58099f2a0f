import random
import re

from cachectl.keynames import globs
from tests.support import fill


def test_our_matching_agrees_with_the_servers(server):
    rng, client = random.Random(1), server.client()
    keys = {bytes(rng.choices(b"ab*[]\\-^\n\xff", k=rng.randint(1, 4))) for _ in range(600)}
    fill(client, keys)
    pieces = [
        "a",
        "b",
        "*",
        "*",
        "?",
        "\\*",
        "\\\\",
        "\\[",
        "[ab]",
        "[^a]",
        "[b-a]",
        "\\x0a",
        "\\xff",
        "]",
    ]
    for _ in range(300):
        pattern = "".join(rng.choices(pieces, k=rng.randint(1, 4)))
        ours = {key for key in keys if re.fullmatch(globs.to_regex(pattern), key)}
        assert ours == set(client.scan_iter(globs.from_text(pattern), count=1000)), pattern


def test_many_stars_do_not_explode():
    assert not re.fullmatch(globs.to_regex("*a" * 40 + "*b"), b"a" * 5000)


def test_covers():
    assert globs.covers("user:*", "user:*:profile")
    assert not globs.covers("user:*:profile", "user:*")
    assert not globs.covers("user:1*", "user:*")
