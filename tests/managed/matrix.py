"""Every command and the library, each reduced to the answer that a user would act on."""

import itertools
import json
import threading
from dataclasses import dataclass
from pathlib import Path

from cachectl.client import BloomGuard, Cache, CacheError
from cachectl.coldstart.key_file import SavedKey, write_keys
from cachectl.errors import CachectlError
from cachectl.follow.applier import FollowOptions
from cachectl.follow.service import Service
from cachectl.sandbox.processes import wait_until
from tests.bloom.support import STRANGER
from tests.client.support import CALM
from tests.support import by_pattern, fill, numbered
from tests.traffic.load import Load
from tests.web import serving

SETTINGS = ("maxmemory 200mb", "maxmemory-policy allkeys-lru", "maxmemory-samples 3")
USERS = numbered("user:%d", 101)[1:]


@dataclass
class Outcome:
    answer: dict | None  # None is a refusal, and a value of None is "unknown"
    said: str


class Refused(Exception):
    pass


class Trial:
    """`shop.redis` is the real server, and `shop.url` leads to it through the service."""

    def __init__(self, shop, cachectl):
        self.shop, self._cachectl, self._said = shop, cachectl, []

    def outcome(self, column):
        client = self.shop.redis
        client.flushall()
        client.config_resetstat()
        for number, key in enumerate(USERS, 1):
            client.set(key, json.dumps({"id": number, "plan": "free"}), ex=3600)
        fill(client, numbered("lock:%d", 5))
        self._said = []
        try:
            answer = COLUMNS[column](self)
        except Refused:
            answer = None
        assert client.config_get("notify-keyspace-events") == {"notify-keyspace-events": ""}
        return Outcome(answer, " ".join(self._said))

    def run(self, *words, dsn=False):
        where = ("-u", self.shop.url, *(("--dsn", self.shop.dsn) if dsn else ()))
        result = self._cachectl(*words, *where)
        self._said.append(result.words)
        if result.code >= 2:
            assert result.code == 3, result.words
            self._said = [result.err]  # only the error may explain a refusal
            raise Refused
        return result

    def json(self, *words, dsn=False):
        return self.run(*words, "--format", "json", dsn=dsn).json

    def reading(self):
        """Half of the reads miss."""
        client = self.shop.server.client()
        return Load(lambda: client.mget("user:1", "user:2", "user:200", "user:201"), 0.005)

    def audit(self):
        report = self.json("audit")
        users, node = (
            by_pattern(report["keyspace"]["families"])["user:*"],
            report["server"]["nodes"],
        )
        found = {finding["rule"] for finding in report["findings"]}
        doubted = {each["rule"] for each in report["unchecked"]}
        rules = ("lock-without-ttl", "maxmemory-samples", "no-maxmemory", "evictable-state")
        return {
            **{rule: None if rule in doubted - found else rule in found for rule in rules},
            **{name: users[name] for name in ("keys", "bytes")},
            "idle": users["idle_seconds"] and True,
            "without_ttl": report["keyspace"]["without_ttl"],
            "maxmemory": node[0].get("maxmemory"),
        }

    def init(self):
        path = Path(f"{self.shop.name}.toml")
        self.run("init", "-o", path)
        return {"locks": "lock:*" in path.read_text()}

    def checklist(self):
        gates = {gate["id"]: gate["status"] for gate in self.json("checklist")["gates"]}
        named = ("explicit-ttl", "ttl-jitter", "eviction-policy", "memory-sizing")
        return {id_: None if gates[id_] == "unknown" else gates[id_] for id_ in named}

    def size(self):
        report = self.json("size")
        knows_limit = not any("limit is unknown" in note for note in report["notes"])
        return {"keys": report["keys"], "limit": report["maxmemory_bytes"] if knows_limit else None}

    def hitrate(self):
        with self.reading():
            report = self.json("hitrate", "--duration", 0.2, "--max-load", 100, "-y")
        users = by_pattern(report["families"]).get("user:*")
        rate = users["hit_rate"] if users else report["server"]["hit_rate"]
        # An estimate needs longer than this to come near.
        return {
            "exact": report["method"] == "exact" or None,
            "rate": None if report["method"] == "estimated" else round(rate, 1),
        }

    def top(self):
        with self.reading():
            report = self.json("top", "--duration", 0.2, "--max-load", 100, "-y")
        return {
            "keys": sorted(row["name"] for row in report["keys"]) or None,
            "exact": report["method"] == "exact" or None,
            "maxmemory": report["server"]["maxmemory"],
            "in use": None if report["server"]["used_memory"] is None else True,
        }

    def cold_start(self):
        client, turns = self.shop.server.client(), itertools.count()

        def read():
            if client.get(key := f"page:{next(turns) % 40}") is None or key == "page:0":
                client.set(key, 1, px=200)

        with Load(read, 0.002):
            report = self.json("cold-start", "--duration", 1, "--max-load", 100, "-y")
        return {"predicted": report["outage"]["loads"] > 0}

    def warm(self):
        keys = [SavedKey(f"user:{id}", "user:*", 1, 60) for id in (1, 200, 201)]
        write_keys(path := Path(f"{self.shop.name}.json"), keys)

        def page(request):
            self.shop.redis.set(f"user:{request.path[1:]}", 1, ex=60)
            return 200, {}, b""

        with serving(page) as site:
            report = self.json(
                "warm", path, "--key", "user:{id}", "--http", f"{site.url}/{{id}}", "-y"
            )
        return {name: report[name] for name in ("warmed", "already_cached", "failed")}

    def discover(self):
        self.shop.redis.mset({f"mail:{id}": f"u{id}@example.com" for id in range(1, 9)})
        report = self.json("discover", "--max-load", 100, "-y", dsn=True)
        return {"templates": [each["template"] for each in report["families"]]}

    def stale(self):
        self.shop.redis.set("user:7", '{"id": 7, "plan": "old"}', ex=3600)
        check = ("--key", "user:{id}", "--query", "SELECT id, plan FROM users WHERE id = $1")
        report = self.json("stale", *check, "--settle", "10ms", "--evict", "-y", dsn=True)
        left = self.shop.redis.exists("user:7", "user:8")
        return {"sampled": report["sampled"], "stale": report["stale"], "left": left}

    def rejitter(self):
        report = self.json("rejitter", "user:*", "--window", "30m", "--include-unknown", "-y")
        spread = len({self.shop.redis.ttl(key) for key in USERS}) > 50
        undone = self.json("rejitter", "--undo", report["journal"], "-y")["changed"]
        return {"spread": spread, "undone": undone == report["changed"]}

    def bloom(self):
        self.json("bloom", "build", "--table", "users", dsn=True)
        self.json("bloom", "add", "users", 500)
        results = self.json("bloom", "check", "users", 1, 500, STRANGER)["results"]
        return {
            "answers": [each["answer"] for each in results],
            "missing": self.json("bloom", "verify", "users", dsn=True)["missing"],
            "state": self.json("bloom", "info", "users")["state"],
            "listed": [each["name"] for each in self.json("bloom", "list")["filters"]],
            "dropped": self.json("bloom", "drop", "users")["dropped"],
        }

    def follow(self):
        shop, table = self.shop, ("--table", "users", "-y", "--lock-timeout", "1m")
        self.json("follow", "install", *table, "--evict", "user:{id}", dsn=True)
        service, errors = Service(shop.dsn, shop.connect, FollowOptions(0.01, 60, 1), 0.3), []

        def work():
            try:
                service.run()
            except CachectlError as error:
                errors.append(str(error))

        thread = threading.Thread(target=work)
        thread.start()
        try:
            shop.sql("UPDATE users SET email = email || 'x' WHERE id <= 50")
            wait_until(lambda: errors or not shop.redis.exists(*USERS[:50]), "the evictions")
            if errors:
                self._said = errors
                raise Refused
            wait_until(lambda: self.run("follow", "status", dsn=True).code == 0, "health")
        finally:
            service.stop.set()
            thread.join()
        left = shop.redis.exists(*USERS)
        return {
            "left": left,
            "removed": self.json("follow", "uninstall", *table, dsn=True)["removed"],
        }

    def stampede(self):
        load = ("--scenario", "cold", "--strategy", "full", "--processes", 1, "--concurrency", 4)
        (run,) = self.json("stampede-test", *load, "-y")["runs"]
        left = self.shop.redis.keys("cachectl:test:*")
        return {"errors": run["errors"], "origin_calls": run["origin_calls"], "left": left}

    def library(self):
        """Where `check` names a setting that does without the bus, it follows that advice."""
        answer, settings = {"bus": True}, {}
        for _ in range(2):
            cache = Cache(self.shop.url, **CALM, **settings)
            self.shop.callback(cache.close)
            try:
                cache.check()
                break
            except CacheError as error:
                self._said.append(str(error))
                if "Set bus=False and local_ttl=0" not in str(error):
                    raise Refused from None
                answer, settings = {"bus": None}, {"bus": False, "local_ttl": 0}
        other, loads = cache.clone(local_ttl=0), []
        self.shop.callback(other.close)

        def read(reader):
            keys = numbered("page:%d", 20)
            reader.get_or_load_many(keys, lambda ks: loads.extend(ks) or dict.fromkeys(ks, 1), 60)
            reader.get_or_load("home", lambda: loads.append("home") or 1, 60, tags=["front"])
            return len(loads)

        counts = [read(cache), read(other)]
        evicted = cache.invalidate("page:1", "page:2") and cache.invalidate_tags("front")
        counts.append(read(other))
        build = ("bloom", "build", "--table", "users", "--dsn", self.shop.dsn)
        assert self._cachectl(*build, "-u", self.shop.server.url).code == 0

        @cache.cached("row:{id}", ttl=60, guard=BloomGuard("users", adds_every_id=True))
        def row(id: int) -> str | None:
            return "loaded"

        rows = [row(1), row(STRANGER)]
        if rows[1] and (fault := cache.stats().setup_fault):  # the guard cannot ask
            self._said, rows = [*self._said, fault], None
        errors = cache.stats().total.redis_errors + other.stats().total.redis_errors
        cache.close()
        other.close()
        return answer | {"loads": counts, "evicted": evicted, "rows": rows, "errors": errors}


COLUMNS = {
    "audit": Trial.audit,
    "init": Trial.init,
    "checklist": Trial.checklist,
    "size": Trial.size,
    "hitrate": Trial.hitrate,
    "top": Trial.top,
    "cold-start": Trial.cold_start,
    "warm": Trial.warm,
    "discover": Trial.discover,
    "stale": Trial.stale,
    "rejitter": Trial.rejitter,
    "bloom": Trial.bloom,
    "follow": Trial.follow,
    "stampede-test": Trial.stampede,
    "library": Trial.library,
}
