"""OpenTelemetry has one provider for a process, so the program runs in its own."""

import json
import subprocess
import sys

PROGRAM = """
import asyncio, json, sys
sys.modules["opentelemetry"] = None  # as if it were not installed
from cachectl.client import AsyncCache, Cache
cache, later = (cls(sys.argv[1], local_ttl=900, redis_timeout=20) for cls in (Cache, AsyncCache))
cache.get_or_load("early", int, 900)
del sys.modules["opentelemetry"]

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, in_memory_span_exporter
cache.get_or_load("before the provider", int, 900)
exporter, provider = in_memory_span_exporter.InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)

@cache.cached("user:{name}", ttl=900, name="user")
def user(name: str):
    with trace.get_tracer("database").start_as_current_span("query"):
        pass
    if name == "secret2":
        raise KeyError("secret")
    return "secret" if name == "secret1" else object()

@later.cached("user:{name}", ttl=900, name="user")
async def awaited(name: str): ...

user("secret1"), user("secret1"), asyncio.run(awaited("secret1")), user("secret3")
try:
    user("secret2")
except KeyError:
    user.invalidate("secret1")
cache.get_or_load_many(["secret:1", "secret:2"], lambda _: {}, 900, family="rows")
print(json.dumps([json.loads(span.to_json()) for span in exporter.get_finished_spans()]))
"""


def test_each_call_is_a_span_with_no_key_or_value(url):
    done = subprocess.run([sys.executable, "-c", PROGRAM, url], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    spans = json.loads(done.stdout)
    ours = [span for span in spans if span["name"] != "query"]
    assert [(span["name"], span["attributes"]["cachectl.outcome"]) for span in ours] == [
        *(
            ("cache get user:*", each)
            for each in ("miss", "local_hit", "redis_hit", "miss", "error")
        ),
        ("cache evict user:*", "evicted"),
        ("cache get rows", "miss"),
    ]
    assert ours[3]["attributes"]["cachectl.not_stored"] == "unstorable"
    assert ours[4]["attributes"]["error.type"] == "KeyError"
    assert spans[0]["parent_id"] == ours[0]["context"]["span_id"]
    assert "secret" not in done.stdout
