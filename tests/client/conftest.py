import contextlib
from concurrent.futures import ThreadPoolExecutor

import fakeredis
import pytest

from cachectl.client import Cache
from cachectl.sandbox.proxy import FaultProxy
from tests.client.support import CALM, OnALoop


@pytest.fixture(scope="session")
def shared_server(shared_sandbox):
    return shared_sandbox.redis()


@pytest.fixture(scope="session")
def sentinel_group(shared_sandbox):
    return shared_sandbox.sentinel(password="s3cret")


@pytest.fixture
def admin(shared_server):
    """A plain client of the shared server, emptied."""
    with shared_server.client() as client:
        client.flushall()
        client.config_resetstat()
        yield client


@pytest.fixture
def url(shared_server, admin):
    return shared_server.url


@pytest.fixture
def proxy(shared_server, admin):
    with FaultProxy(("127.0.0.1", shared_server.port)) as proxy:
        proxy.url = f"redis://127.0.0.1:{proxy.port}/0"
        yield proxy


@pytest.fixture(params=["threads", "asyncio"])
def flavour(request):
    return request.param


@contextlib.contextmanager
def _opener(build, url):
    opened = []

    def open_cache(server=url, **settings):
        opened.append(build(server, **CALM | settings))
        return opened[-1]

    yield open_cache
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda cache: cache.close(), opened))


@pytest.fixture
def open_cache(flavour, url):
    """Makes caches of each flavour. Two of them share only Redis, as two processes would."""
    with _opener(Cache if flavour == "threads" else OnALoop, url) as opener:
        yield opener


@pytest.fixture
def open_sync(url):
    with _opener(Cache, url) as opener:
        yield opener


@pytest.fixture(scope="session")
def two_shards(shared_sandbox):
    return shared_sandbox.cluster(shards=2)


@pytest.fixture(params=["standalone", "cluster", "fakeredis"])
def anywhere(request, flavour, open_cache):
    """Like `open_cache`, on each kind of server."""
    if request.param == "standalone":
        return open_cache
    if request.param == "cluster":
        cluster = request.getfixturevalue("two_shards")
        for primary in cluster.primaries:
            primary.client().flushall()
        return lambda **settings: open_cache(cluster.url, **settings)
    fake = fakeredis.FakeRedis if flavour == "threads" else fakeredis.FakeAsyncRedis
    server = fakeredis.FakeServer()
    return lambda **settings: open_cache(fake(server=server), **settings)
