"""The demo: real commands against private servers."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from cachectl.cli.command import Exit
from cachectl.errors import CannotFinish
from cachectl.report import terminal
from cachectl.report.model import Block, Code, Document, Heading, Paragraph
from cachectl.sandbox import Sandbox, shop
from cachectl.text import shell

_TO_TRY = (("audit", "--all"), ("audit", "--format", "json"), ("explain", "evictable-state"))


def _say(*blocks: Block) -> None:
    terminal.render(Document("", blocks), sys.stdout)
    _blank_line()


def _blank_line() -> None:
    sys.stdout.write("\n")
    sys.stdout.flush()


class _Tour:
    def __init__(self, folder: Path, url: str) -> None:
        self._folder = folder
        # The user's own servers, passwords and journals stay out of it.
        own = ("REDIS", "PG", "DATABASE_URL")
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(own)}
        self._env |= {"REDIS_URL": url, "XDG_STATE_HOME": str(folder)}
        (folder / "cachectl.toml").touch()

    def step(self, title: str, *words: str, expect: Exit = Exit.DONE) -> None:
        _say(Heading(title), Code(["$ " + shell("cachectl", *words)]))
        command = [sys.executable, "-m", "cachectl", *words]
        code = subprocess.run(command, env=self._env, cwd=self._folder, check=False).returncode
        if code != expect:
            raise CannotFinish(f"the demo's '{words[0]}' step ended with exit code {code}")
        _blank_line()


def run_tour(*, keep: bool) -> None:
    _say(Paragraph("Starting a private Redis and filling it as a small shop would...", "quiet"))
    with Sandbox() as sandbox:
        server = sandbox.redis(*shop.SETTINGS)
        with server.client() as client:
            shop.fill(client)
        tour = _Tour(server.folder, server.url)
        tour.step("What will hurt?", "audit")
        with server.client() as client, shop.shoppers(client):
            tour.step("Which families miss?", "hitrate", "--duration", "2s", "--yes")
        tour.step("Flatten the cliff", "rejitter", "product:*", "--window", "10m", "--yes")
        if keep:
            _wait(server.url)


def _wait(url: str) -> None:
    program = sys.argv[0] if Path(sys.argv[0]).name == "cachectl" else "cachectl"
    _say(
        Paragraph(f"The server stays up at {url} until Ctrl-C. In another terminal:"),
        Code([f"export REDIS_URL={url}", *(shell(program, *words) for words in _TO_TRY)]),
    )
    with contextlib.suppress(KeyboardInterrupt):
        signal.pause()
