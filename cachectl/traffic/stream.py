"""Reads one window of one node's MONITOR stream. Values pass through and are never kept.

The same connection carries `keymiss` events, each just before the line of its command, and
`expired` and `evicted` events.
"""

import codecs
import math
import re
from collections.abc import Callable, Sequence

import hiredis

from cachectl.protocol.entries import MAGIC, Step
from cachectl.protocol.names import OWN_PREFIX
from cachectl.servers.link import CLIENT_NAME
from cachectl.traffic.activity import Activity, argument_bytes
from cachectl.traffic.commands import REMOVE_MEMBERS, Commands, Effect, removes_at_once
from cachectl.traffic.departures import Cause
from cachectl.traffic.miss_estimator import MissEstimator, ttl_of
from cachectl.traffic.miss_tracker import MissTracker
from cachectl.traffic.tally import TrafficTally

_ARGUMENT = re.compile(rb'"((?:[^"\\]++|\\.)*+)"')
# cachectl's scripts name their step in the first argument after the keys.
_OWN_STEP = re.compile(rb'"%b[a-z-]+"' % OWN_PREFIX)
# What applications store to say that a row does not exist.
_NOT_FOUND = re.compile(rb'(?i) (?:"\d+" )?"_*(?:|null|nil|none|N;|not.?found|missing)_*"(?: |$)')
# How cachectl's commands read strings, for when their connections cannot be told apart.
_OWN_RANGES = tuple(b' "0" "%d"' % last for last in (len(MAGIC) - 1, 1 << 20))
_NAMED_AS_OURS = b' "%b"' % CLIENT_NAME.encode()
_TIME_BYTES = len("1798712241.606027 ")
_MOST_CLIENTS = 10_000
_STORES = (Step.COMMIT, Step.OVERWRITE, Step.WRITE)
_DEPARTURES: dict[bytes, Cause] = {b"expired": "expired", b"evicted": "evicted"}
_READ, _OTHER = Effect.READ, Effect.OTHER
_OF_ONE_KEY = (Effect.READ, Effect.READ_PART, Effect.READ_AND_CHANGE, Effect.MEASURE, Effect.PROBE)
_LOOKING = (*_OF_ONE_KEY, Effect.EXISTS, Effect.BY_SPECS)
_LOOKS_TWICE = (b"xread", b"xreadgroup")  # to check its arguments, and then to answer


def _unescaped(argument: bytes) -> bytes:
    return codecs.escape_decode(argument)[0] if 92 in argument else argument


def _address(client: bytes) -> bytes:
    """Of `[0 10.0.0.7:5000] `."""
    return client.partition(b" ")[2][:-2]


def _words(line: bytes) -> list[bytes]:
    return [_unescaped(word) for word in _ARGUMENT.findall(line)]


def _arguments(line: bytes) -> list[bytes]:
    return _words(line)[1:]


class Stream:
    """Counts what lies between the `start` and `end` markers, which are ECHO commands."""

    def __init__(
        self,
        tally: TrafficTally,
        db: int,
        start: bytes,
        end: bytes,
        *,
        exact: bool,
        replica: bool,
        commands: Commands | None = None,
    ) -> None:
        self._tally, self._exact = tally, exact
        self._commands = commands or Commands({})
        self._own_clients: set[bytes] = set()  # as lines name them; their reads are left out
        self._scanners: set[bytes] = set()  # clients that have asked for a key's type
        self._db = b" [%d " % db
        self._reader = hiredis.Reader()
        self._tracker = MissTracker(tally, replica=replica)
        self.estimator = None if exact else MissEstimator(self._tracker, tally)
        self.markers: dict[bytes, Callable[[], None]] = {start: self._begin, end: self._end}
        self.counting = self.ended = self.subscribed = False
        self.lookups = self.miss_events = self.commands = 0
        self.reads = self.probes = self.reads_elsewhere = 0  # the last are in other databases
        self.unannounced: set[bytes] = set()  # the names of such commands that were seen
        self._missed: list[bytes] = []
        self._reads: list[bytes] = []
        self._writes = 0
        self._own_script = False
        self._step: tuple[str, list[bytes]] | None = (
            None  # and its keys, until the script proves to run
        )
        self._just_checked: dict[bytes, bytes] = {}  # by client, the key of its last EXISTS

    @property
    def seconds(self) -> float:
        return self._tracker.now_s - self._tracker.began_s if self._tracker.began_s else 0

    def _begin(self) -> None:
        self.counting = True
        self._tracker.began_s = self._tracker.now_s

    def _end(self) -> None:
        self.counting, self.ended = False, True

    def feed(self, data: bytes) -> None:
        self._reader.feed(data)
        items = list(iter(self._reader.gets, False))
        missed, db, effects = self._missed, self._db, self._commands
        estimator, own = None if self._exact else self.estimator, self._own_clients
        note_read, checked = self._reads.append, self._just_checked
        activity, history = self._tally.activity, self._tally.history
        plain_reads, missed_reads = list[list[bytes]](), list[list[bytes]]()
        for place, line in enumerate(items):
            if type(line) is not bytes:
                if type(line) is list and line[0] == b"message" and self.counting:
                    if cause := _DEPARTURES.get(line[1][-7:]):
                        self._tracker.left(line[2], cause)
                    else:
                        self.miss_events += 1
                        missed.append(line[2])
                elif type(line) is list and line[0] == b"subscribe":
                    self.subscribed = True
                continue
            parts = line.split(b'"', 4)
            if len(parts) < 5:
                parts += [b""] * 4
            effect = effects[parts[1]]
            if missed or history or not place & 63:
                self._set_clock(line)
            # Most lines are plain reads, which must not cost a call.
            if (
                effect is _READ
                and self.counting
                and not (self._own_script or checked or 92 in parts[3])
                and db in parts[0]
                and parts[0][_TIME_BYTES:] not in own
                and not (activity and parts[0].endswith(b" lua] "))
            ):
                note_read(parts[3])
                if history:
                    self._tracker.read(parts[3])
                if activity:
                    plain_reads.append(parts)
                    if missed:
                        missed_reads.append(parts)
                if estimator:
                    if parts[3] in estimator.ends_at_s:
                        self._set_clock(line)
                    estimator.read(parts[3], parts[0])
                elif missed:
                    self._tracker.miss(parts[3], self._tracker.now_s)
            elif activity:
                self._attribute(activity, line, parts, effect)
            elif effect is not _OTHER or self._own_script:
                self._command(line, parts, effect)
            if missed:
                missed.clear()
        if activity:
            activity.note_reads(plain_reads, missed_reads)
        self.commands += len(items)
        self.lookups += len(self._reads)
        self.reads += len(self._reads)
        self._tally.reads.update(self._reads)
        self._reads.clear()
        self._tracker.sweep()
        self._tally.settle()

    def finish(self) -> None:
        self._tracker.sweep(final=True)

    def _set_clock(self, line: bytes) -> None:
        if line[:1].isdigit() and not self.ended:
            self._tracker.now_s = float(line[: line.index(b" ")])

    def _attribute(
        self, activity: Activity, line: bytes, parts: list[bytes], effect: Effect
    ) -> None:
        """`_command`, and what it counted also goes to the client."""
        origin, tally = parts[0].partition(b" ")[2], self._tally
        reads, writes = len(self._reads), self._writes
        self._command(line, parts, effect)
        if not (self.counting and self._db in parts[0] and line[:1].isdigit()):
            return
        if counts := activity.note_call(origin, parts):
            counts.reads += len(self._reads) - reads
            counts.writes += self._writes - writes
            counts.misses += min(len(self._missed), len(self._reads) - reads)
        if effect is Effect.STORE_PAIRS:
            arguments = _arguments(line)
            for key, value in zip(arguments[::2], arguments[1::2], strict=False):
                tally.value_bytes[key] += len(value)
        elif effect in (Effect.STORE, Effect.ADD, Effect.CHANGE) and not self._own_script:
            key = _arguments(line)[0] if 92 in parts[3] else parts[3]
            tally.value_bytes[key] += argument_bytes(parts[4][2:])
        elif effect is Effect.SCRIPT and self._step and self._step[0] in _STORES:
            tally.value_bytes[self._step[1][0]] += max(map(len, _arguments(line)))

    def _command(self, line: bytes, parts: list[bytes], effect: Effect) -> None:
        client, key = parts[0].partition(b" ")[2], parts[3]
        self._set_clock(line)
        if effect is Effect.ECHO and (action := self.markers.pop(key, None)):
            action()
        if effect is Effect.CLIENT and key.lower() == b"setname":
            self.note_client(_address(client), is_ours=parts[4] == _NAMED_AS_OURS)
        elif effect is Effect.PING and key == OWN_PREFIX:
            self.note_client(_address(client), is_ours=True)
        if not self.counting:
            return
        in_script = client.endswith(b" lua] ")
        if self._own_script and not in_script:
            self._own_script, self._step = False, None
        elif self._step:
            (step, stepped), self._step = self._step, None
            for each in stepped:
                self._library_step(step, each, 1 / len(stepped))
        if self._db not in parts[0]:
            lookups = self._leave_out(line, effect)
            self.reads_elsewhere += 0 if effect is Effect.PROBE else lookups
            return
        # The follower's evictions are cachectl's too, and those count.
        if self._own_script or (client in self._own_clients and effect in _LOOKING):
            self._leave_out(line, effect)
            return
        if 92 in key:
            key = _arguments(line)[0]
        match effect:
            case Effect.READ_PART if line.endswith(_OWN_RANGES):
                self.lookups += 1
            case Effect.PROBE:
                self._probe(client, parts[1])
            case Effect.MEASURE if client in self._scanners:
                self._probe(client, parts[1])
            case Effect.READ | Effect.READ_PART | Effect.MEASURE:
                self._read([key], client)
            case Effect.BY_SPECS:
                self._by_specs(line, client)
            case Effect.READ_UNANNOUNCED:
                self._read_unannounced(parts[1].upper(), key)
            case Effect.READ_AND_CHANGE:
                self._read([key], client)
                if self.estimator:
                    self.estimator.set_ttl(key, None)
                    if parts[1].lower() != b"getex":
                        self.estimator.delete(key)
                if parts[1].lower() == b"getdel" and not self._missed:
                    self._tracker.left(key, "invalidated")
                if parts[1].lower() == b"getset":
                    self._write(key, False, None)
            case Effect.EXISTS:
                self._read(_arguments(line), b"")
                if len(self._just_checked) > 10_000:
                    self._just_checked.clear()
                if not self._missed:
                    self._just_checked[client] = key
            case Effect.STORE:
                options = parts[4][-60:].lower().split(b'" "')[1:]
                options = [option.rstrip(b'"') for option in options]
                if b"get" in options and parts[1].lower() == b"set":
                    self._read([key], client)
                ttl_s = ttl_of(parts[1], parts[4]) if self.estimator else None
                self._write(key, b"nx" not in options, ttl_s)
                if b"nx" in options:
                    self._tally.stores_if_absent[key] += 1
                if _NOT_FOUND.match(parts[4]):
                    self._tally.not_found_stores[key] += 1
            case Effect.STORE_PAIRS:
                for each in _arguments(line)[::2]:
                    self._write(each, True, math.inf)
            case Effect.ADD:
                self._write(key, False, None)
                if parts[1].lower() == b"setnx":
                    self._tally.stores_if_absent[key] += 1
            case Effect.CHANGE:
                self._change(key)
                if parts[1].lower() in REMOVE_MEMBERS:  # if it is missed next, that was its last
                    self._tracker.left(key, "invalidated")
            case Effect.DELETE:
                for each in _arguments(line):
                    self._delete(each)
            case Effect.SET_TTL:
                if self.estimator:
                    self.estimator.set_ttl(key, ttl_of(parts[1], parts[4]))
                if removes_at_once(parts[1], parts[4], self._tracker.now_s):
                    self._tracker.left(key, "invalidated")
            case Effect.FLUSH:
                if self.estimator:
                    self.estimator.forget_all()
                self._tracker.all_left({*self._reads, *self._tally.reads, *self._tally.writes})
            case Effect.SCRIPT:
                self._script(line)

    def note_client(self, address: bytes, *, is_ours: bool) -> None:
        """All the clients of a socket file share one address, so none of them is left out."""
        origin = b"%b%b] " % (self._db[1:], address)
        if is_ours and not address.startswith(b"unix:") and len(self._own_clients) < _MOST_CLIENTS:
            self._own_clients.add(origin)
        else:
            self._own_clients.discard(origin)

    def _leave_out(self, line: bytes, effect: Effect) -> int:
        """Returns the lookups that the server counts for it."""
        count = 0
        if effect in _OF_ONE_KEY:
            count = 1
        elif effect is Effect.EXISTS:
            count = len(_arguments(line))
        elif effect is Effect.BY_SPECS:
            words = _words(line)
            reads = (spec for spec in self._commands.specs(words) if spec.use == "read")
            count = sum(len(spec.keys(words)) for spec in reads)
        self.lookups += count
        return count

    def _probe(self, client: bytes, command: bytes) -> None:
        self.lookups += 1
        self.probes += 1
        is_shared = b" unix:" in client or client.endswith(b" lua] ")
        if command.lower() == b"type" and not is_shared and len(self._scanners) < _MOST_CLIENTS:
            self._scanners.add(client)

    def _by_specs(self, line: bytes, client: bytes) -> None:
        words = _words(line)
        specs = self._commands.specs(words)
        if reads := [key for spec in specs if spec.use == "read" for key in spec.keys(words)]:
            if words[0].lower() in _LOOKS_TWICE:
                self.lookups += len(reads)
                self._missed[:] = dict.fromkeys(self._missed)
            self._read(reads, client)
        for spec in specs:
            for key in () if spec.use == "read" else spec.keys(words):
                if spec.use == "add":
                    self._write(key, False, None)
                elif spec.use == "change":
                    self._change(key)
                else:
                    self._delete(key)

    def _read(self, keys: Sequence[bytes], client: bytes) -> None:
        if not keys:
            return
        if self._just_checked.pop(client, None) == keys[0] and not self._missed:
            self.lookups += 1  # EXISTS and then GET are one read
            keys = keys[1:]
        self._reads += keys
        for key in keys if self._tally.history else ():
            self._tracker.read(key)
        if self._exact:
            asked = set(keys) if self._missed else ()  # SORT also looks up keys that it makes up
            for key in self._missed:
                if key in asked:
                    self._tracker.miss(key, self._tracker.now_s, share=1 / len(self._missed))
        elif self.estimator:
            stamp = b"%f" % self._tracker.now_s
            for key in keys:
                self.estimator.read(key, stamp)

    def _read_unannounced(self, command: bytes, key: bytes) -> None:
        self.unannounced.add(command)
        self._reads.append(key)
        self._tracker.read(key)
        self.lookups -= 1
        if command == b"HGETDEL":  # a hit can leave no key, so a probe would take it for a miss
            self._tally.unjudged_reads[key] += 1
            if self.estimator:
                self.estimator.set_ttl(key, None)
        else:  # its misses are estimated, even where those of other commands are exact
            self.estimator = self.estimator or MissEstimator(self._tracker, self._tally)
            self.estimator.read(key, b"%f" % self._tracker.now_s)

    def _change(self, key: bytes) -> None:
        self._tally.changes[key] += 1
        self._count_write(key)
        if self.estimator:
            self.estimator.write(key, None)
        self._tracker.close(key)

    def _count_write(self, key: bytes) -> None:
        self._tally.writes[key] += 1
        self._writes += 1

    def _delete(self, key: bytes) -> None:
        self._tally.deletes[key] += 1
        self._writes += 1
        self._tracker.left(key, "invalidated")
        if self.estimator:
            self.estimator.delete(key)

    def _write(self, key: bytes, whole: bool, ttl_s: float | None) -> None:
        self._count_write(key)
        if not whole:
            self._tally.additions[key] += 1
        explained = self.estimator.write(key, ttl_s) if self.estimator else False
        self._tracker.write(key, whole=whole, explained=explained)

    def _script(self, line: bytes) -> None:
        if not _OWN_STEP.search(line):
            return
        _, count, *rest = _arguments(line)
        step = rest[int(count) :][:1] if count.isdigit() and int(count) else []
        if step and step[0].startswith(OWN_PREFIX):
            # A NOSCRIPT call is shown too, and is then repeated.
            self._own_script, self._step = (
                True,
                (step[0].removeprefix(OWN_PREFIX).decode("latin-1"), rest[: int(count)]),
            )

    def _library_step(self, step: str, key: bytes, share: float) -> None:
        if self.estimator:  # its scripts write the key in ways that are not followed here
            self.estimator.set_ttl(key, None)
        if step == Step.ACQUIRE:
            if self.estimator and self.estimator.take_read(key):
                self._tracker.miss(key, self._tracker.now_s)
            self._tracker.claim(key, share)
        elif step == Step.EVICT:
            self._delete(key)
        elif step == Step.MARK:
            self._tracker.left(key, "invalidated")
        elif step == Step.REFRESH:
            self._tracker.close(key)
        elif step in _STORES:
            if self.estimator and step != Step.COMMIT:
                self.estimator.write(key, None)
            self._count_write(key)
            self._tracker.write(key, whole=True, explained=True)
