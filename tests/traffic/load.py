"""Traffic that counts its own hits."""

import itertools
import random
import threading
import time
from collections import Counter
from unittest import mock

from cachectl.traffic.observer import Observer
from tests.support import fill, numbered


class Load:
    """Repeats `step` in a thread. Each family's share of hits is the same at every moment.

    How many steps fit in a second depends on the machine. So a command that this process runs
    keeps each MONITOR window open past its duration, until it has seen `least_steps` whole steps.
    """

    def __init__(self, step, pause_s=0.001, least_steps=1):
        self._step, self._pause_s, self._least_steps = step, pause_s, least_steps
        self._steps = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def _run(self):
        while not self._stop.is_set():
            self._step()
            self._steps += 1
            time.sleep(self._pause_s)

    def _prolonged(self, listen):
        def listen_long_enough(observer, windows, watchdog, loads, end_at):
            enough = self._steps + 1 + self._least_steps  # the step under way is seen in part
            while True:
                early_end = listen(observer, windows, watchdog, loads, end_at)
                is_over = early_end or observer.stopped() or not self._thread.is_alive()
                if is_over or self._steps >= enough:
                    return early_end
                end_at = time.monotonic() + 0.05

        return listen_long_enough

    def __enter__(self):
        self._patch = mock.patch.object(Observer, "_listen", self._prolonged(Observer._listen))
        self._patch.start()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        self._patch.stop()


class CacheAside:
    """`good:*` hits 95% of the time, `poor:*` 40%, and `ghost:*` never, nor is it filled."""

    def __init__(self, client, writer=None):
        self._client, self._writer = client, writer or client
        self._rng, self._turns = random.Random(1), itertools.count()
        self.hits, self.reads = Counter(), Counter()
        fill(self._writer, numbered("good:%d", 200) + numbered("poor:%d", 200), ex=900)

    def __call__(self):
        turn = next(self._turns)
        for family, missing in (("good", turn % 20 == 0), ("poor", turn % 5 < 3), ("ghost", True)):
            key = f"{family}:{1000 + turn if missing else self._rng.randrange(200)}"
            found = self._client.get(key) is not None
            self.reads[f"{family}:*"] += 1
            self.hits[f"{family}:*"] += found
            if not found and family != "ghost":
                self._writer.set(key, "private-value", ex=900)

    def rate(self, pattern):
        return self.hits[pattern] / self.reads[pattern]
