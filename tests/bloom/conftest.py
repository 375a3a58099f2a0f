import pytest

from tests.bloom.support import Shop


@pytest.fixture(scope="session")
def filter_server(shared_sandbox):
    return shared_sandbox.redis()


@pytest.fixture
def shop(postgres, filter_server, cachectl):
    """A database of its own with `users` 1 to 100, and an emptied Redis."""
    with filter_server.client() as client:
        client.flushall()
    with Shop(postgres, filter_server, cachectl) as made:
        yield made
