import pytest

from tests.bloom.conftest import filter_server, shop

__all__ = ["filter_server", "shop"]


@pytest.fixture
def stale(shop, cachectl):
    def run(*options, dsn=None, format="json"):
        servers = ("-u", shop.url, "--dsn", dsn or shop.dsn)
        return cachectl("stale", *servers, "--format", format, "--settle", 0.1, "-y", *options)

    return run
