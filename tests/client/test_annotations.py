"""An annotation may name a class that is defined later, or imported only for a type checker."""

import sys
import types

import fakeredis
import pytest

from cachectl.client import Cache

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
