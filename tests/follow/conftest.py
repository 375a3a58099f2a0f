import pytest

from cachectl.follow.wal import source
from tests.bloom.conftest import filter_server, shop
from tests.follow.support import Stepped

__all__ = ["filter_server", "shop"]


@pytest.fixture
def follower(shop, monkeypatch):
    monkeypatch.setattr(source, "PATIENCE_S", 60)
    return Stepped(shop)


@pytest.fixture(params=["outbox", "wal"])
def each_source(request, shop):
    """The tests that use it are the contract that both sources keep."""
    shop.source = request.param
