import fakeredis
import pytest

from cachectl.client import Cache, CacheUsageError


@pytest.fixture
def cache():
    with Cache(fakeredis.FakeRedis()) as made:
        yield made


def test_a_methods_invalidate_needs_no_self(cache):
    rows = {7: "old"}

    class Repository:
        @cache.cached("m:{id}:{lang}", ttl=300, ignore=["self"])
        def get(self, id: int, lang: str = "en") -> str:
            return rows[id]

    repository = Repository()
    for arguments in [(7,), (7, "en"), (repository, 7), (repository, 7, "en")]:
        assert repository.get(7) == rows[7]
        rows[7] += "er"
        assert repository.get.key(*arguments) == "m:7:en"
        repository.get.invalidate(*arguments)
    assert repository.get(7) == rows[7]


def test_an_ambiguous_call_is_refused(cache):
    @cache.cached("p:{id}:{page}", ttl=300, ignore=["db"])
    def page(db, id: int, page: int = 1) -> int:
        return id

    assert page.key(7) == page.key(object(), 7) == "p:7:1"
    assert page.key(id=7, page=2) == page.key(None, 7, 2) == "p:7:2"
    with pytest.raises(CacheUsageError, match="whether the arguments include 'db'"):
        page.invalidate(7, 2)
