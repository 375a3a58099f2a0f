"""An annotation may name a class that is defined later, or imported only for a type checker."""

import dataclasses
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Annotated

import fakeredis
import pytest

from cachectl.client import Cache, PickleCodec
from tests.client.support import Origin, never

PROGRAM = """
import dataclasses
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

@dataclasses.dataclass
class Member:
    id: int
    sponsor: Member | None = None

    @cache.cached("member:{self.id}:sponsored:{id}", ttl=900, ignore=["db"])
    def sponsored(self, db: Session, id: int) -> Member:
        loads.append(id)
        return Member(id, self)

def count(db: Session = None) -> int:
    return 1
"""
# From 3.14 on, annotations wait until they are read, with no import to ask for that.
STARTS = ["from __future__ import annotations"]
if sys.version_info >= (3, 14):
    STARTS.append("")


@pytest.mark.parametrize("start", STARTS)
def test_a_method_that_returns_its_own_class(monkeypatch, start):
    module = types.ModuleType("members")
    monkeypatch.setitem(sys.modules, "members", module)
    with Cache(fakeredis.FakeRedis(), local_ttl=0) as module.cache:
        module.loads = []
        exec(start + PROGRAM, vars(module))
        ada = module.Member(1)
        assert [ada.sponsored(None, 2) for _ in range(2)] == [module.Member(2, ada)] * 2
        assert (module.loads, module.cache.get_or_load("n", module.count, 9)) == ([2], 1)


@dataclasses.dataclass
class Unresolved:
    field: "Missing"  # noqa: F821


@pytest.mark.parametrize(
    "hint",
    ["a list of rows", "sys.Missing", "int[str]", [int], Annotated[int, {}], Callable[[int], int]],
)
def test_an_annotation_that_is_no_usable_type_counts_as_none(open_sync, hint):
    cache, origin = open_sync(), Origin([1])

    def load(id):
        return origin()

    load.__annotations__ = {"id": hint, "return": hint}
    assert [cache.cached("k:{id}", 900)(load)(1) for _ in range(2)] == [[1]] * 2
    assert cache.get_or_load("k:1", never, 900, type=hint) == [1]
    load = functools.wraps(load)(lambda keys: {"a": 1})
    assert (cache.get_or_load_many(["a"], load, 900), origin.loads) == ({"a": 1}, 1)


def test_nor_does_a_type_with_an_undefined_field_break_the_call(open_sync):
    cache = open_sync(codec=PickleCodec("secret"))
    for load in (lambda: Unresolved(1), never):
        assert cache.get_or_load("k", load, 900, type=Unresolved) == Unresolved(1)


def test_a_framework_gets_annotations_that_it_need_not_look_up(open_sync):
    def endpoint(id: "int", db: "Origin") -> "list[Unresolved]": ...

    signature = inspect.signature(open_sync().cached("k:{id}", 900, ignore=["db"])(endpoint))
    assert signature.parameters["db"].annotation is Origin
    assert signature.return_annotation == list[Unresolved]
