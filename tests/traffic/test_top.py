import fcntl
import itertools
import os
import re
import select
import signal
import struct
import termios

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from cachectl.sandbox.processes import wait_until
from cachectl.traffic.activity import argument_bytes
from tests.support import cluster_client, fill, finish, numbered, spawn
from tests.traffic.load import Load
from tests.traffic.test_stream import quoted

SETTING = "notify-keyspace-events"


def named(rows):
    return {row["name"]: row for row in rows}


@pytest.fixture
def top(cachectl):
    def run(url, *options):
        done = cachectl(
            "top", "-u", url, "--duration", 1, "--max-load", 100, "--format", "json", *options
        )
        assert done.code == 0, done.err
        assert "private" not in done.words
        return done.json

    return run


@pytest.fixture
def shop(server):
    web = redis.Redis(port=server.port, client_name="web", protocol=2)
    cron, turns = redis.Redis(port=server.port, protocol=2), itertools.count()
    fill(web, numbered("product:%d", 10))

    def step():
        web.mget("product:1", "product:1", f"product:{next(turns) % 20}")
        web.get("product:1")
        web.eval("return redis.call('GET', KEYS[1])", 1, "product:2")
        cron.set("mail:ada@example.com", b"private\xff" * 100)

    with Load(step, least_steps=200):
        yield web


def test_families_keys_clients_and_commands(server, shop, top):
    report = top(server.url, "-y")
    products, mail = report["families"]
    assert (products["name"], products["writes"], mail["reads"]) == ("product:*", 0, 0)
    assert products["hit_rate"] == pytest.approx(0.9, abs=0.02)
    assert mail["bytes_in"] == mail["writes"] * (800 + len("mail:ada@example.com"))
    assert report["keys"][0]["name"] == "product:1"
    assert named(report["keys"])["mail:<email>"]["bytes_in"] == mail["bytes_in"]
    web, cron = report["clients"]
    assert (web["name"], web["reads"], web["misses"]) == (
        "web",
        products["reads"],
        products["misses"],
    )
    assert (cron["name"][:10], cron["bytes_in"]) == ("127.0.0.1:", mail["bytes_in"])
    assert [row["name"] for row in report["commands"]] == ["MGET", "GET", "SET", "EVAL"]
    assert report["server"]["used_memory"] > 0 < report["server"]["mean_command_seconds"]
    assert shop.config_get(SETTING)[SETTING] == ""


def test_without_consent_a_clients_hit_rate_is_not_guessed(server, shop, top):
    report = top(server.url)
    assert (report["method"], report["clients"][0]["hit_rate"]) == ("estimated", None)


def test_without_monitor_there_are_still_commands(server, shop, top):
    shop.execute_command("ACL", "SETUSER", "u", "on", ">pw", "~*", "&*", "+@all", "-monitor")
    report = top(server.url.replace("//", "//u:pw@"))
    assert (report["keys"], "MGET" in named(report["commands"])) == ([], True)
    assert "+monitor" in report["notes"][0]


def test_only_new_slow_commands_with_their_family_and_client(server, top):
    web = redis.Redis(port=server.port, client_name="web", protocol=2)
    slow = "for i = 1, 5e6 do end"
    web.eval(slow, 1, "old:1")
    with Load(lambda: web.eval(slow, 1, "report:7", "private"), 0.1):
        found = top(server.url)["slow"]
    assert {(each["command"], each["family"], each["client"]) for each in found} == {
        ("EVAL", "report:*", "web")
    }


def test_connections_that_come_and_go_are_one_host(server, top):
    def step():
        with redis.Redis(port=server.port, protocol=2) as client:
            client.get("a:1")

    with Load(step, 0.01, least_steps=10):
        (client,) = top(server.url)["clients"]
    assert (client["name"], client["connections"] > 5) == ("127.0.0.1", True)


def test_on_a_cluster(cluster, top):
    client, turns = cluster_client(cluster), itertools.count()
    with Load(lambda: client.get(f"a:{next(turns) % 50}")):
        report = top(cluster.url, "-y")
    assert sum(row["reads"] for row in report["clients"]) == report["families"][0]["reads"] > 0


@given(st.lists(st.binary(max_size=12).filter(lambda raw: b'"' not in raw), min_size=1, max_size=4))
def test_arguments_are_measured_as_sent(arguments):
    assert argument_bytes(" ".join(map(quoted, arguments)).encode()[1:]) == sum(map(len, arguments))


class Terminal:
    def __init__(self, *words):
        self.ours, self.theirs = os.openpty()
        fcntl.ioctl(self.theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        self.mode, self.seen = termios.tcgetattr(self.theirs), ""
        env = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")} | {
            "TERM": "xterm"
        }
        self.process = spawn(*words, stdin=self.theirs, stdout=self.theirs, env=env)

    def read(self):
        while select.select([self.ours], [], [], 0.05)[0]:
            self.seen += os.read(self.ours, 1 << 16).decode(errors="replace")
        return self.seen

    def screen(self, containing):
        def last():
            return re.sub(r"\x1b\[[?\d]*[a-zA-Z]", "", self.read().rpartition("\x1b[H")[2])

        wait_until(lambda: containing in last(), f"'{containing}' on the screen")
        return re.split(r"\r+\n", last())

    def press(self, keys):
        os.write(self.ours, keys.encode())


@pytest.mark.parametrize("end", ["q", signal.SIGINT, signal.SIGTERM])
def test_the_screen_fits_sorts_pauses_and_cleans_up(server, shop, end):
    odd = "x:\x1b[31m" + "漢" * 90
    with Load(lambda: shop.get(odd)):
        terminal = Terminal("top", "-u", server.url, "-y", "--reveal-keys")
        lines = terminal.screen("product:*")
    assert (len(lines), max(map(len, lines))) == (24, 80)
    assert "\x1b[31m" not in terminal.seen
    terminal.press("1w")
    assert terminal.screen("by writes")[4].startswith("mail:")
    terminal.press("p")
    terminal.screen("PAUSED")
    wait_until(lambda: not any("O" in each["flags"] for each in shop.client_list()), "no MONITOR")
    terminal.press(end) if end == "q" else terminal.process.send_signal(end)
    assert finish(terminal.process).code == (130 if end == signal.SIGINT else 0)
    assert terminal.read().endswith("\x1b[?25h\x1b[?1049l")
    assert termios.tcgetattr(terminal.theirs) == terminal.mode
    assert shop.config_get(SETTING)[SETTING] == ""


def test_watch_has_the_same_screen_and_outlives_a_restart(server):
    terminal = Terminal("hitrate", "-u", server.url, "--watch", "--duration", 0.2, "-y")
    terminal.screen("No traffic")
    server.kill()
    terminal.screen("Trying again")
    server.start()
    with Load(lambda: server.client().get("a:1")):
        terminal.screen("Method: exact")
        terminal.screen("a:*")
    terminal.press("q")
    assert (finish(terminal.process).code, server.client().config_get(SETTING)[SETTING]) == (0, "")
