"""The shop's cached reads and its writes. Run as a module, it serves made-up visitors.

It needs REDIS_URL, DATABASE_URL, the table in schema.sql, and:

    cachectl follow install --table users --bloom users --evict 'user:{id}'
    cachectl follow run
"""

import os
import random
import time
from dataclasses import dataclass
from typing import Any

import psycopg

from cachectl.client import BloomGuard, Cache

cache = Cache(os.environ.get("REDIS_URL", "redis://127.0.0.1:6379/0"))


@dataclass(frozen=True)
class User:
    id: int
    name: str


def _query(sql: str, *arguments: object) -> tuple[Any, ...] | None:
    # A real application would take the connection from a pool.
    with psycopg.connect(os.environ["DATABASE_URL"]) as db:
        return db.execute(sql, arguments).fetchone()


@cache.cached("user:{id}", ttl=300, guard=BloomGuard("users"))
def get_user(id: int) -> User | None:
    row = _query("SELECT id, name FROM users WHERE id = %s", id)
    return User(*row) if row else None


def rename_user(id: int, name: str) -> None:
    _query("UPDATE users SET name = %s WHERE id = %s RETURNING id", name, id)
    get_user.invalidate(id)  # the follower would too, but this way the writer reads its own write


def main() -> None:
    while True:
        get_user(int(random.paretovariate(0.5)))  # a few users are popular, and some ids are absent
        if random.random() < 0.05:
            rename_user(random.randint(1, 20), f"user {random.randrange(10_000)}")
        time.sleep(0.01)


if __name__ == "__main__":
    main()
