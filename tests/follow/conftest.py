import pytest

from cachectl.follow.wal import source, stream
from tests.bloom.conftest import filter_server, shop
from tests.follow.support import Stepped

__all__ = ["filter_server", "shop"]


@pytest.fixture
def follower(shop, monkeypatch):
    monkeypatch.setattr(source, "PATIENCE_S", 60)
    # It stands still between its steps, which Postgres must not take for a freeze.
    monkeypatch.setattr(stream, "FROZEN_AFTER_S", 600)
    return Stepped(shop)


@pytest.fixture(params=["outbox", "wal"])
def each_source(request, shop):
    """The tests that use it are the contract that both sources keep."""
    shop.source = request.param
