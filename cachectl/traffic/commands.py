"""What each command in a MONITOR stream means for a cache."""

import re
from collections.abc import Sequence
from enum import Enum, auto

from cachectl.traffic.key_specs import KeySpec, Specs


class Effect(Enum):
    READ = auto()  # of its first argument
    READ_PART = auto()
    READ_AND_CHANGE = auto()
    READ_UNANNOUNCED = auto()  # the server counts neither a hit nor a miss, and sends no event
    EXISTS = auto()
    MEASURE = auto()  # a read, unless a scanner such as redis-cli --bigkeys sends it
    PROBE = auto()  # counted by the server, but no read of the cache
    BY_SPECS = auto()
    STORE = auto()
    STORE_PAIRS = auto()
    ADD = auto()  # a write that can take several commands, or that never overwrites
    CHANGE = auto()  # builds on the old value, which a cache has no need to do
    DELETE = auto()
    SET_TTL = auto()
    FLUSH = auto()
    SCRIPT = auto()
    CLIENT = auto()
    PING = auto()
    ECHO = auto()
    OTHER = auto()


# What a server's description of a command does not tell.
_MEANINGS = {
    Effect.READ_PART: "getrange",
    Effect.READ_AND_CHANGE: "getex getdel getset",
    Effect.READ_UNANNOUNCED: "hgetex hgetdel",
    Effect.EXISTS: "exists",
    Effect.MEASURE: "strlen hlen llen scard zcard xlen dump",
    Effect.PROBE: "type ttl pttl expiretime pexpiretime object touch "
    "httl hpttl hexpiretime hpexpiretime",
    Effect.STORE: "set setex psetex json.set",
    Effect.STORE_PAIRS: "mset",
    Effect.ADD: "setnx msetnx hset hmset hsetnx hsetex sadd zadd rpush lpush",
    Effect.CHANGE: "incr incrby incrbyfloat decr decrby hincrby hincrbyfloat zincrby append "
    "setbit setrange bitfield pfadd xadd hdel srem spop zrem zpopmin zpopmax lpop rpop lrem lset "
    "lmove rpoplpush",
    Effect.DELETE: "del unlink",
    Effect.SET_TTL: "expire pexpire expireat pexpireat persist rename",
    Effect.FLUSH: "flushdb flushall swapdb",
    Effect.SCRIPT: "eval evalsha eval_ro evalsha_ro",
    Effect.CLIENT: "client",
    Effect.PING: "ping",
    Effect.ECHO: "echo",
    Effect.OTHER: "fcall fcall_ro memory migrate",  # a function's own commands are shown too
}
_FIRST_KEY, _DESTINATION = KeySpec(), KeySpec("add")
_STREAMS = KeySpec(last=-1, after=b"STREAMS", parts=2)
# For a server that will not describe its commands, and for what Redis 6.2 leaves out.
_BUILT_IN: dict[tuple[KeySpec, ...], str] = {
    (_FIRST_KEY,): "get getbit substr digest bitcount bitpos bitfield_ro hget hmget hgetall hkeys "
    "hvals hexists hstrlen hrandfield hscan smembers sismember smismember srandmember sscan "
    "lrange lindex lpos sort sort_ro zrange zrevrange zrangebyscore zrevrangebyscore zrangebylex "
    "zrevrangebylex zscore zmscore zrank zrevrank zcount zlexcount zrandmember zscan xrange "
    "xrevrange xpending geodist geohash geopos geosearch georadius georadius_ro georadiusbymember "
    "georadiusbymember_ro json.get",
    (KeySpec(last=-1),): "mget sunion sinter sdiff pfcount",
    (KeySpec(last=1),): "lcs",
    (KeySpec(last=-2),): "json.mget",
    (KeySpec(first=2),): "xinfo",
    (KeySpec(counted=True),): "zunion zinter zdiff zintercard sintercard",
    (_STREAMS,): "xread xreadgroup",
    (_DESTINATION, KeySpec(first=2, last=-1)): "sunionstore sinterstore sdiffstore",
    (_DESTINATION, KeySpec(first=2)): "zrangestore geosearchstore",
    (_DESTINATION, KeySpec(first=2, counted=True)): "zunionstore zinterstore zdiffstore",
}
_MOST_SPELLINGS = 5000


class Commands(dict[bytes, Effect]):
    """By name, in whatever letter case a client used, since MONITOR shows that."""

    def __init__(self, described: Specs, *, is_valkey: bool = False) -> None:
        built_in = {n.encode(): specs for specs, names in _BUILT_IN.items() for n in names.split()}
        self._specs = built_in | described
        for name, specs in self._specs.items():
            container = name.partition(b"|")[0]
            is_plain = specs == (_FIRST_KEY,) and name == container
            self[container] = Effect.READ if is_plain else Effect.BY_SPECS
        self.update({n.encode(): each for each, names in _MEANINGS.items() for n in names.split()})
        if is_valkey:
            self[b"hgetex"] = Effect.READ

    def __missing__(self, command: bytes) -> Effect:
        effect = self.get(command.lower(), Effect.OTHER)
        if len(self) < _MOST_SPELLINGS:
            self[command] = effect
        return effect

    def specs(self, words: Sequence[bytes]) -> tuple[KeySpec, ...]:
        """Of a command whose effect is BY_SPECS, from its name and arguments."""
        return self._specs.get(b"|".join(words[:2]).lower()) or self._specs.get(
            words[0].lower(), ()
        )


REMOVE_MEMBERS = frozenset(b"hdel srem spop zrem zpopmin zpopmax lpop rpop lrem".split())
_UNITS_OF_A_DEADLINE = {b"expireat": 1, b"pexpireat": 1000}


def removes_at_once(command: bytes, rest: bytes, now_s: float) -> bool:
    """Of a SET_TTL command, from what follows its key. Redis sends no `expired` event for these."""
    name, number = command.lower(), re.match(rb' "(-?\d{1,19})"', rest)
    if name == b"rename" or not number:
        return name == b"rename"
    return int(number[1]) <= now_s * _UNITS_OF_A_DEADLINE.get(name, 0)
