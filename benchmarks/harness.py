"""What the benchmarks of the commands share: a keyspace, and timing of whole processes."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

CACHECTL = str(Path(sys.executable).with_name("cachectl"))

# Of 20 keys: 11 products, 4 profiles, 2 uuids, 2 random tokens and 1 piece of free text.
_FILL = """
local words = {'red', 'wool', 'cheap', 'winter', 'kids', 'shoes', 'coat', 'lamp', 'tent', 'gift'}
local value = string.rep('v', 40)
for i = tonumber(ARGV[1]), tonumber(ARGV[2]) do
  local kind, name = i % 20, 'product:' .. i
  if kind >= 19 then
    name = 'search:' .. string.gsub(tostring(i), '%d', function(d) return words[d + 1] .. ' ' end)
  elseif kind >= 17 then
    name = 'sess:' .. string.gsub(string.sub(redis.sha1hex(i), 1, 32), '[1357]', 'X')
  elseif kind >= 15 then
    local groups = '(........)(....)(....)(....)(............).*'
    name = 'celery-task-meta-' .. string.gsub(redis.sha1hex(i), groups, '%1-%2-%3-%4-%5')
  elseif kind >= 11 then
    name = 'user:' .. i .. ':profile'
  end
  redis.call('SET', name, value, 'EX', 36000 + i % 7200)
end
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: float
    output: str


def run(*command: object, stdin: str = "", exits: tuple[int, ...] = (0,)) -> Run:
    """A whole process, with none of the developer's servers or config in reach."""
    own = ("REDIS", "PG", "DATABASE_URL")
    env = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=output,
            cwd=folder,
            env=env | {"XDG_STATE_HOME": folder},
        )
        with process.stdin:
            process.stdin.write(stdin.encode())
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in exits:
            raise SystemExit(f"{command} ended with exit code {process.returncode}")
        output.seek(0)
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Run(seconds, peak_bytes / 1e6, output.read())


def median(runs: list[Run]) -> Run:
    seconds = statistics.median(each.seconds for each in runs)
    return Run(seconds, max(each.peak_mb for each in runs), runs[0].output)


def fill_mixed(client, start: int, stop: int) -> None:
    for first in range(start, stop, 100_000):
        client.eval(_FILL, 0, first, min(first + 100_000, stop) - 1)


def show(label: str, result: Run, note: str = "") -> None:
    print(f"{label:<46}{result.seconds:8.2f} s{result.peak_mb:6.0f} MB  {note}", flush=True)
