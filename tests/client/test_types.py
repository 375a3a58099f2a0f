"""The types that a user's checker sees."""

import random
import re
import subprocess
import sys
import typing

from cachectl.client import Cache, Settings
from cachectl.protocol.settings import SettingChanges
from tests.support import ROOT

# mypy must object to the marked lines, and to no other.
PROGRAM = """
from datetime import timedelta
from typing import assert_type

from cachectl.client import AsyncCache, Cache

cache = Cache("redis://cache", local_ttl=timedelta(seconds=1), jitter_mode="centre")
Cache("redis://cache", local_tll=1)  # wrong
Cache("redis://cache", bus="yes")  # wrong
assert_type(cache.clone(beta=2), Cache)
cache.clone(jitter_mode="sideways")  # wrong
assert_type(cache.get_or_load("a", lambda: 7, 60), int)
assert_type(cache.get_or_load_many(["a"], lambda _: {"a": 7}, 60), dict[str, int | None])
assert_type(cache.stats().setup_fault, str | None)

@cache.cached("user:{id}", ttl=60)
def name(id: int) -> str:
    return ""

assert_type(name(7), str)
assert_type(name.invalidate(7), bool)
name("7")  # wrong

later = AsyncCache("redis://cache", max_loads=1.5)  # wrong

@later.cached("user:{id}", ttl=60)
async def age(id: int) -> int:
    return 0

async def main() -> None:
    assert_type(await age(7), int)
    assert_type(await age.invalidate(7), bool)
    await later.check()
"""


def test_a_type_checker_sees_settings_arguments_and_results(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "program.py"]
    out = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program.py:(\d+): error", out))) == wrong, out


def test_every_setting_is_a_typed_keyword():
    assert list(typing.get_type_hints(SettingChanges)) == list(Settings.__dataclass_fields__)


def test_a_clone_keeps_the_random_source(server):
    ttls = []
    for _ in range(2):
        with Cache(server.url, rng=random.Random(1), jitter=1).clone() as cache:
            cache.invalidate("a")
            cache.get_or_load("a", lambda: 1, 10**7)
        ttls.append(server.client().ttl("a"))
    assert abs(ttls[0] - ttls[1]) < 100
