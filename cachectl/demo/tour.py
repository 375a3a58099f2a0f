"""The demo: real commands against private servers, from a failing checklist to a passing one."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import psycopg
import redis

from cachectl.demo import faults
from cachectl.errors import CannotFinish, Exit
from cachectl.protocol.names import CLIENTS_KEY
from cachectl.report import terminal
from cachectl.report.model import Block, Code, Document, Heading, Paragraph
from cachectl.sandbox import Sandbox
from cachectl.sandbox.binaries import postgres_program
from cachectl.sandbox.processes import wait_until
from cachectl.text import shell

_EXAMPLE = Path(__file__).parent
_APP = "cachectl.demo.shop"
_STALE = ("stale", "--settle", "1s", "--yes")
_NOT_FOLLOWED = {
    "search:*": "Results may be an hour old",
    "product:*": "The catalogue changes only with a release",
    "page:*": "The sitemap is made once a day",
}
_TO_TRY = (
    "audit --all",
    "top",
    "stampede-test",
    "follow status",
    "bloom check users 7 99999",
)


def _say(*blocks: Block) -> None:
    terminal.render(Document("", blocks), sys.stdout)
    sys.stdout.write("\n")
    sys.stdout.flush()


class _Tour:
    def __init__(self, sandbox: Sandbox, *, pause: bool) -> None:
        self._sandbox, self._pause = sandbox, pause
        self.redis, postgres = sandbox.redis(*faults.SETTINGS), sandbox.postgres()
        self.client = self.redis.client()
        faults.fill(self.client)
        with psycopg.connect(postgres.dsn) as db:
            db.execute((_EXAMPLE / "schema.sql").read_bytes())
        shutil.copy(_EXAMPLE / "cachectl.toml", self.redis.folder)
        self.servers = {"REDIS_URL": self.redis.url, "DATABASE_URL": postgres.dsn}
        # The user's own servers, passwords and journals stay out of it.
        own = ("REDIS", "PG", "DATABASE_URL")
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(own)}
        self._env |= {**self.servers, "XDG_STATE_HOME": str(self.redis.folder)}

    def chapter(self, title: str) -> None:
        if self._pause:
            input(f"Press Enter for the next step: {title}. ")
        _say(Heading(title))

    def _run(self, words: tuple[str, ...], output: int | None) -> int:
        command = [sys.executable, "-m", "cachectl", *words]
        return subprocess.call(command, env=self._env, cwd=self.redis.folder, stdout=output)

    def show(self, *words: str, expect: Exit = Exit.DONE, quiet: bool = False) -> None:
        """Type a command and run it. A `quiet` one prints nothing more."""
        terminal.render(Document("", [Code(["$ " + shell("cachectl", *words)])]), sys.stdout)
        sys.stdout.write("" if quiet else "\n")
        sys.stdout.flush()
        code = self._run(words, subprocess.DEVNULL if quiet else None)
        if code != expect:
            raise CannotFinish(f"the demo's '{words[0]}' step ended with exit code {code}")
        sys.stdout.write("" if quiet else "\n")

    def psql(self, statement: str) -> None:
        _say(Code([f'$ psql -c "{statement}"']))
        command = [str(postgres_program("psql")), "-Xqc", statement, self.servers["DATABASE_URL"]]
        subprocess.run(command, env=self._env, check=True)

    def declare_cache(self, reasons: dict[str, str]) -> None:
        """By pattern, why no change of a row need evict its keys."""
        lines = []
        for pattern, reason in reasons.items():
            lines += ["[[families]]", f'pattern = "{pattern}"', 'kind = "cache"']
            lines.append(f'no_evict_reason = "{reason}"')
        with (self.redis.folder / "cachectl.toml").open("a") as config:
            config.write("\n".join(["", *lines, ""]))
        said = (
            "The audit asked what a family is, and only users will be followed. In cachectl.toml:"
        )
        _say(Paragraph(said), Code(lines))

    def start(self, module: str, *words: str) -> None:
        self._sandbox.spawn([sys.executable, "-m", module, *words], self._env)

    def follower_is_ready(self) -> bool:
        return self._run(("follow", "status"), subprocess.DEVNULL) == Exit.DONE


def run_tour(*, keep: bool, pause: bool) -> None:
    _say(Paragraph("Starting a private Redis and Postgres, filled as a small shop's...", "quiet"))
    with Sandbox() as sandbox:
        tour = _Tour(sandbox, pause=pause)
        _say(Heading("1. What will hurt?"))
        tour.show("audit")
        tour.chapter("2. Which families miss?")
        with faults.shoppers(tour.redis.client()):
            tour.show("hitrate", "--duration", "2s", "--yes")
        tour.chapter("3. What does a cold key do to the database?")
        tour.show("stampede-test", "--scenario", "cold")
        tour.chapter("4. Is the cache right?")
        faults.cache_users(tour.client, tour.servers["DATABASE_URL"])
        tour.show("discover", "--yes")
        tour.psql("UPDATE users SET name = 'Ada' WHERE id = 7")
        tour.show(*_STALE, "--evict", expect=Exit.GATE_FAILED)
        tour.chapter("5. The checklist fails")
        tour.show("checklist", expect=Exit.GATE_FAILED)
        tour.chapter("6. The fixes")
        _fix(tour)
        tour.chapter("7. The checklist passes")
        tour.show("checklist", "--strict", "--app", f"{_APP}:cache")
        if keep:
            _wait(tour)


def _fix(tour: _Tour) -> None:
    tour.show("rejitter", "product:*", "--window", "10m", "--yes")
    tour.declare_cache(_NOT_FOLLOWED)
    tour.show("rejitter", "search:*", "--set-missing", "1h", "--yes", quiet=True)
    tour.show(
        "follow",
        "install",
        "--table",
        "users",
        "--bloom",
        "users",
        "--evict",
        "user:{id}",
        "--evict",
        "user:{id}:profile",
        "--evict",
        "user:{id}:prefs",
        "--yes",
        quiet=True,
    )
    _move_state_out(tour.client)
    tour.client.config_set("maxmemory-policy", "volatile-lru")
    tour.start("cachectl", "follow", "run")
    wait_until(tour.follower_is_ready, "the follower")
    tour.show("bloom", "info", "users")
    tour.psql("UPDATE users SET name = 'Grace' WHERE id = 8")
    tour.show(*_STALE, "--key", "user:{id}", "--query", "SELECT * FROM users WHERE id = $1")
    tour.start(_APP)
    done = (
        "Also done: logins, locks and jobs are taken off this server, the policy is volatile-lru, "
        "'cachectl follow run' is running, and the shop now reads through cachectl.client."
    )
    _say(Paragraph(done))
    wait_until(lambda: _has_counters(tour.client), "the shop's counters")


def _move_state_out(client: redis.Redis) -> None:
    for pattern in faults.STATE:
        client.delete(*client.scan_iter(pattern, count=1000))


def _has_counters(client: redis.Redis) -> bool:
    names: list[Any] = client.zrange(CLIENTS_KEY, 0, 0)
    return any(b"user:*" in (client.get(name) or b"") for name in names)


def _wait(tour: _Tour) -> None:
    program = sys.argv[0] if Path(sys.argv[0]).name == "cachectl" else "cachectl"
    exports = [f"export {name}={value}" for name, value in tour.servers.items()]
    _say(
        Paragraph("The servers stay up until Ctrl-C. In another terminal:"),
        Code([*exports, *(f"{shell(program)} {words}" for words in _TO_TRY)]),
    )
    with contextlib.suppress(KeyboardInterrupt):
        signal.pause()
