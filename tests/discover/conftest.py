import pytest

from cachectl.servers.postgres import parameters
from tests.bloom.conftest import filter_server, shop

__all__ = ["filter_server", "shop"]


@pytest.fixture
def run(shop, cachectl, monkeypatch):
    """A command on the shop's two servers, with consent and with no rests."""
    # A fix leaves the password out.
    monkeypatch.setenv("PGPASSWORD", parameters(shop.dsn)["password"])

    def invoke(command, *options, dsn=None, url=None, format="json", consent=("-y",)):
        servers = ("-u", url or shop.url, "--dsn", dsn or shop.dsn, "--max-load", 100)
        settle = ("--settle", 0.02) if command == "stale" else ()
        return cachectl(command, *servers, "--format", format, *settle, *consent, *options)

    return invoke
