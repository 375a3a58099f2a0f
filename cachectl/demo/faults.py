"""The cache of a small shop, with the faults that such caches have."""

import random
import string
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
import redis

SETTINGS = ("maxmemory 256mb", "maxmemory-policy allkeys-lru")
STATE = ("sess:*", "celery*", "lock:*")
PRODUCTS = 60_000
USERS = 12_000
_WORDS = (
    "red blue wool linen cheap small large winter summer kids leather cotton shoes shirt coat "
    "socks lamp table mug tent bike scarf boots gift"
)


def fill(client: redis.Redis, seed: int = 7) -> None:
    rng = random.Random(seed)
    pipe = client.pipeline(transaction=False)

    def token(length: int) -> str:
        return "".join(rng.choices(string.ascii_letters + string.digits, k=length))

    def jittered(ttl_s: int) -> int:
        return rng.randint(ttl_s // 10, ttl_s)

    # A warm-up job gave the whole catalogue one deadline.
    deadline = int(time.time()) + 3600
    for product in range(1, PRODUCTS + 1):
        pipe.set(f"product:{product}", "p" * 300, exat=deadline)
    for user in range(1, USERS + 1):
        pipe.set(f"user:{user}:profile", "u" * 200, ex=jittered(1800))
        if user % 3 == 0:
            pipe.set(f"user:{user}:prefs", "p" * 60, ex=jittered(21_600))
    # Search results were cached with no TTL.
    for _ in range(8000):
        pipe.set("search:" + " ".join(rng.sample(_WORDS.split(), rng.randint(2, 4))), "s" * 500)
    # Logins and jobs share the cache's server, and its eviction policy.
    for _ in range(3000):
        pipe.set(f"sess:{token(32)}", "s" * 120, ex=jittered(86_400))
        pipe.set(
            f"celery-task-meta-{uuid.UUID(int=rng.getrandbits(128))}", "r", ex=jittered(86_400)
        )
    pipe.rpush("celery", *(token(80) for _ in range(200)))
    # Three workers died between SETNX and EXPIRE.
    for order in range(1, 41):
        pipe.set(f"lock:order:{order}", token(16), ex=None if order <= 3 else 3000)
    pipe.set("page:sitemap", "x" * 5_000_000, ex=86_400)
    for _ in range(5000):
        pipe.get(f"product:{rng.randint(1, PRODUCTS * 21 // 20)}")
    pipe.execute()


def cache_users(client: redis.Redis, dsn: str) -> None:
    """As JSON, with nothing to evict it when a row changes."""
    rng, pipe = random.Random(7), client.pipeline(transaction=False)
    with psycopg.connect(dsn) as db:
        for id_, row in db.execute("SELECT id, to_json(users)::text FROM users LIMIT 500"):
            pipe.set(f"user:{id_}", row, ex=rng.randint(1800, 3600))
    pipe.execute()


@contextmanager
def shoppers(client: redis.Redis, seed: int = 7) -> Iterator[None]:
    """Cache-aside traffic in which preferences mostly miss, and unknown products always do."""
    rng, stop = random.Random(seed), threading.Event()

    def browse() -> None:
        while not stop.wait(0.002):
            client.mget([f"product:{rng.randint(1, PRODUCTS * 101 // 100)}" for _ in range(20)])
            user = rng.randint(1, USERS)
            for key in (f"user:{user}:profile", f"user:{user}:prefs"):
                if client.get(key) is None:
                    client.set(key, "p" * 60, ex=rng.randint(600, 21_600))

    thread = threading.Thread(target=browse, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
