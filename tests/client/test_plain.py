"""The plain values of the Django backend, around an outage."""

import pytest

from cachectl.client import PickleCodec
from cachectl.client.plain import PlainValues
from cachectl.client.runtime import run_blocking


@pytest.mark.parametrize("write", ["set", "add"])
def test_a_late_eviction_spares_a_newer_value(open_sync, proxy, admin, write, monkeypatch):
    cache = open_sync(proxy.url, breaker_failures=0)
    values = PlainValues(cache, PickleCodec("s" * 32), disposable=True)
    values.set({"old": 1}, None)
    invalidator = cache._running_core().invalidator
    catch_up = invalidator.catch_up

    async def not_yet(*_):
        pass

    monkeypatch.setattr(invalidator, "catch_up", not_yet)
    proxy.kill()
    assert values.set({"old": 2, "new": 2}, None) == ["old", "new"]
    proxy.restore()
    if write == "set":
        assert values.set({"new": 3}, None) == []
    else:
        assert values.add("new", 3, None)
    run_blocking(catch_up())
    assert values.get(["old", "new"]) == {"new": 3}
