"""How fast hitrate analyses, and what it costs the server. Run: python -m benchmarks.hitrate"""

import contextlib
import json
import socket
import subprocess
import time

import hiredis

from benchmarks.harness import CACHECTL
from cachectl.sandbox import Sandbox
from cachectl.sandbox.binaries import redis_program
from cachectl.traffic.departures import Departures
from cachectl.traffic.stream import Stream
from cachectl.traffic.tally import TrafficTally

_COMMANDS = 1_000_000
# Nine in ten of 100,000 keys exist.
_FILL = """
for i = 0, 99999 do
  if i % 10 > 0 then redis.call('SET', string.format('key:%012d', i), 'v') end
end
"""


def load(server, *options):
    command = [redis_program("redis-benchmark"), "-p", server.port, "-r", 100_000, "-q", *options]
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)


def record(server) -> bytes:
    """A real stream of GETs and their keymiss events."""
    client = server.client()
    client.config_set("notify-keyspace-events", "Em")
    client.config_set("client-output-buffer-limit", "pubsub 0 0 0")
    with socket.create_connection(("127.0.0.1", server.port)) as tap:
        tap.sendall(b"MONITOR\r\nSUBSCRIBE __keyevent@0__:keymiss\r\n")
        data = bytearray(tap.recv(1 << 20))
        client.echo("start")
        load(server, "-t", "get", "-P", 64, "-n", _COMMANDS).wait()
        client.echo("end")
        while not data.endswith(b'"end"\r\n'):
            data += tap.recv(1 << 20)
    client.config_set("notify-keyspace-events", "")
    return bytes(data)


def analysis(data: bytes) -> None:
    pieces = [data[at : at + (1 << 17)] for at in range(0, len(data), 1 << 17)]
    started, reader = time.perf_counter(), hiredis.Reader()
    for piece in pieces:
        reader.feed(piece)
        list(iter(reader.gets, False))
    bare_s = time.perf_counter() - started
    print(f"hiredis, only splitting the stream: {_COMMANDS / bare_s:,.0f} commands/s")
    for method in ("exact", "estimated", "top"):
        departures = Departures() if method == "exact" else None
        started, tally = (
            time.perf_counter(),
            TrafficTally((), departures, by_client=method == "top"),
        )
        stream = Stream(tally, 0, b"start", b"end", exact=method != "estimated", replica=False)
        for piece in pieces:
            stream.feed(piece)
            if stream.estimator:
                stream.estimator.apply(stream.estimator.plan_probe(), [])
        stream.finish()
        (family,) = tally.families(1)
        took_s = time.perf_counter() - started
        rate = family.reads / took_s
        print(f"{method}: {rate:,.0f} commands/s, {took_s / bare_s:.1f}× hiredis's time")


def cost(server, title: str, *options) -> None:
    client = server.client()

    def sample(*hitrate_options):
        command = [CACHECTL, "hitrate", "-u", server.url, "--format", "json", "--duration", "4"]
        before, started = client.info(), time.perf_counter()
        if hitrate_options:
            output = subprocess.run([*command, *hitrate_options], capture_output=True, check=True)
            seen = f", {json.loads(output.stdout)['seconds'] / 4:.0%} of the time observed"
        else:
            time.sleep(4)
            seen = ""
        after = client.info()
        calls = after["total_commands_processed"] - before["total_commands_processed"]
        cpu_s = sum(after[name] - before[name] for name in ("used_cpu_sys", "used_cpu_user"))
        return calls / (time.perf_counter() - started), cpu_s / calls, seen

    with load(server, *options, "-n", 500_000_000) as generator, contextlib.ExitStack() as stack:
        stack.callback(generator.kill)
        rate, cpu_s, _ = sample()
        print(f"{title}: {rate:,.0f}/s alone")
        for label, flags in (("default", ["-y"]), ("--max-load 100", ["-y", "--max-load", "100"])):
            ours, our_cpu_s, seen = sample(*flags)
            ratios = f"throughput {ours / rate:.2f}×, CPU a command {our_cpu_s / cpu_s:.2f}×"
            print(f"  {label}: {ratios}{seen}")


def main() -> None:
    with Sandbox() as sandbox:
        server = sandbox.redis()
        server.client().eval(_FILL, 0)
        analysis(record(server))
        cost(server, "GET", "-t", "get", "-c", 4)
        cost(server, "GET, pipelines of 16", "-t", "get", "-c", 4, "-P", 16)
        cost(server, "SET of 4 kB", "-t", "set", "-c", 4, "-d", 4096)


if __name__ == "__main__":
    main()
