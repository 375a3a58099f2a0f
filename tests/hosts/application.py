"""One small application, for every server and job queue. It uses its caches at import.

Its "database" is a hash of versions, read through redis-py, which looks after its own forks.
"""

import asyncio
import json
import os

import celery
import django
import redis
from django.conf import settings
from django.core.cache import cache as backend

from cachectl.client import AsyncCache, Cache

URL = os.environ["CACHE_UNDER_TEST"]
CALM = {"redis_timeout": 20}

settings.configure(
    CACHES={
        "default": {"BACKEND": "cachectl.django.CacheBackend", "LOCATION": URL, "OPTIONS": CALM}
    }
)
django.setup()
rows = redis.Redis.from_url(URL)
cache, later = Cache(URL, local_ttl=600, **CALM), AsyncCache(URL, local_ttl=600, **CALM)


def flush(batch, totals):
    rows.hset("batches", batch, totals["views"])


views = cache.counter("views", flush, every=0.5)


@cache.cached("user:{id}", ttl=900, name="user")
def user(id: int) -> list[int]:
    return [id, int(rows.hget("versions", id) or 0)]


@later.cached("user:{id}", ttl=900, name="user")
async def awaited_user(id: int) -> list[int]:
    return await asyncio.to_thread(user.uncached, id)


assert user(0) == backend.get_or_set("at import", lambda: [0, 0])


def answer(id, writes):
    if writes:
        with cache.invalidating(user.key(id)):
            rows.hincrby("versions", id)
    views.add("views")
    backend.set(f"cart:{id}", f"of {id}")
    return {"user": user(id), "cart": backend.get(f"cart:{id}"), "pid": os.getpid()}


def wsgi(request, respond):
    body = json.dumps(answer(int(request["PATH_INFO"][1:]), request["REQUEST_METHOD"] == "POST"))
    respond("200 OK", [("Content-Length", str(len(body)))])
    return [body.encode()]


async def asgi(request, _, send):
    id = int(request["path"][1:])
    found = await asyncio.to_thread(answer, id, request["method"] == "POST")
    found["user"] = await awaited_user(id)
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": json.dumps(found).encode()})


def job(id, writes):
    """For both queues, which hand the answer back through a list."""
    rows.rpush(f"answers:{id}", json.dumps(answer(id, writes)))


queue = celery.Celery(broker=URL)
queue.task(name="job")(job)
