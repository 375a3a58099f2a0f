import pytest

from tests.bloom.conftest import filter_server, shop
from tests.follow.support import Stepped

__all__ = ["filter_server", "shop"]


@pytest.fixture
def follower(shop):
    return Stepped(shop)
