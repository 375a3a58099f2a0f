"""A database and a Redis, and the commands pointed at them."""

import contextlib
import re
import secrets

import psycopg
import redis
from psycopg import sql

from cachectl.bloom import build
from cachectl.bloom.health import health_of
from cachectl.bloom.store import FilterStore
from cachectl.protocol.address import parse_url
from cachectl.protocol.filters.layout import FilterKeys
from cachectl.servers.topology import connect
from tests.support import ROOT

KEY = "cachectl:bloom:{users}"
DRAFT = KEY + ":next"
# With 100 rows in a filter for 10,000, a false positive is a chance of 1 in 10**15.
STRANGER = 999_999
_ON_POSTGRES = ("build", "verify", "install", "uninstall", "status", "run")


class Shop(contextlib.ExitStack):
    source = "outbox"

    def __init__(self, postgres, server, cachectl, options=""):
        super().__init__()
        self.postgres, self._cachectl = postgres, cachectl
        self.name = f"shop_{secrets.token_hex(4)}"
        self._administer(f"CREATE DATABASE {self.name} {options}")
        self.callback(self._administer, f"DROP DATABASE {self.name} WITH (FORCE)")
        self.callback(
            self._administer,
            "SELECT pg_terminate_backend(active_pid, 30000) FROM pg_replication_slots "
            f"WHERE database = '{self.name}'",
        )
        self.dsn = postgres.dsn_for(self.name)
        self.db = self.session()
        self.use(server)
        self.sql(
            "CREATE TABLE users (id bigint PRIMARY KEY, email text, plan text DEFAULT 'free');"
            "INSERT INTO users SELECT n, 'u' || n || '@example.com' FROM generate_series(1, 100) n"
        )

    def _administer(self, statement):
        with psycopg.connect(self.postgres.dsn, autocommit=True) as db:
            db.execute(statement)

    def use(self, server):
        self.server, self.url = server, server.url
        if hasattr(server, "primaries"):
            self.redis = redis.RedisCluster.from_url(server.url, protocol=2)
        else:
            self.redis = getattr(server, "primary", server).client()
        self.callback(self.redis.close)
        return server

    def session(self, dsn=None, autocommit=True):
        db = psycopg.connect(dsn or self.dsn, autocommit=autocommit, client_encoding="UTF8")
        self.callback(db.close)
        return db

    def sql(self, statement, *arguments):
        """The first column, if there are rows."""
        cursor = self.db.execute(statement, arguments or None)
        return [row[0] for row in cursor] if cursor.description else None

    def role(self, *grants):
        """The address for a new role. `{}` in a grant is its name."""
        name = f"role_{secrets.token_hex(4)}"
        for statement in ("CREATE ROLE {} LOGIN", *grants):
            self.sql(sql.SQL(statement).format(sql.Identifier(name)))
        return self.postgres.dsn_for(self.name, name)

    def arguments(self, *words, dsn=None):
        on_postgres = ("--dsn", dsn or self.dsn) if words[1] in _ON_POSTGRES else ()
        return (*words[:2], "-u", self.url, *on_postgres, *words[2:])

    def run(self, *words, dsn=None):
        return self._cachectl(*self.arguments(*words, dsn=dsn))

    def json(self, *words, code=0, dsn=None):
        result = self.run(*words[:2], "--format", "json", *words[2:], dsn=dsn)
        assert result.code == code, result.words
        return result.json

    def build(self, *options, table="users", dsn=None):
        return self.json("bloom", "build", "--table", table, *options, dsn=dsn)

    def answers(self, *values, name="users"):
        results = self.json("bloom", "check", name, "--", *values)["results"]
        return [each["answer"] for each in results]

    def connect(self):
        return connect(parse_url(self.url), 30)

    def store(self, name="users"):
        return FilterStore(self.enter_context(self.connect()), FilterKeys(name))

    def health(self, name="users"):
        with self.connect() as deployment:
            return health_of(FilterStore(deployment, FilterKeys(name)))

    def waiting_for_a_lock(self):
        query = "SELECT 1 FROM pg_stat_activity WHERE datname = %s AND wait_event_type = 'Lock'"
        return self.sql(query, self.name)


def after_the_scan(monkeypatch, action):
    scan = build.fill
    monkeypatch.setattr(build, "fill", lambda *arguments: (scan(*arguments), action())[0])


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)
