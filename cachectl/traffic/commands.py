"""What each command in a MONITOR stream means for a cache."""

import re
from enum import Enum, auto


class Effect(Enum):
    READ = auto()  # of its first argument
    READ_ALL = auto()
    READ_PART = auto()
    READ_AND_CHANGE = auto()
    EXISTS = auto()
    LOOKUP = auto()  # counted by the server, but no read of the cache: TTL, and scanners' probes
    STORE = auto()
    STORE_PAIRS = auto()
    ADD = auto()  # a write that can take several commands, or that never overwrites
    CHANGE = auto()  # builds on the old value, which a cache has no need to do
    DELETE = auto()
    SET_TTL = auto()
    FLUSH = auto()
    SCRIPT = auto()
    ECHO = auto()
    OTHER = auto()


_NAMES = {
    Effect.READ: "get getbit bitfield_ro hget hmget hgetall hkeys "
    "hvals hexists smembers sismember smismember srandmember lrange lindex zrange "
    "zrevrange zrangebyscore zrevrangebyscore zrangebylex zscore zmscore zrank zrevrank json.get",
    Effect.READ_ALL: "mget",
    Effect.READ_PART: "getrange",
    Effect.READ_AND_CHANGE: "getex getdel getset",
    Effect.EXISTS: "exists",
    Effect.LOOKUP: "type ttl pttl expiretime pexpiretime object strlen hlen llen scard zcard "
    "zcount xlen xrange xrevrange dump bitcount hscan sscan zscan hstrlen lpos "
    "hrandfield hpttl httl",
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
    Effect.ECHO: "echo",
}


class _Effects(dict[bytes, Effect]):
    """MONITOR shows a command in the letter case that its client used."""

    def __missing__(self, command: bytes) -> Effect:
        effect = self.get(command.lower(), Effect.OTHER)
        if len(self) < 5000:
            self[command] = effect
        return effect


EFFECTS = _Effects(
    {name.encode(): effect for effect, names in _NAMES.items() for name in names.split()}
)

REMOVE_MEMBERS = frozenset(b"hdel srem spop zrem zpopmin zpopmax lpop rpop lrem".split())
_UNITS_OF_A_DEADLINE = {b"expireat": 1, b"pexpireat": 1000}


def removes_at_once(command: bytes, rest: bytes, now_s: float) -> bool:
    """Of a SET_TTL command, from what follows its key. Redis sends no `expired` event for these."""
    name, number = command.lower(), re.match(rb' "(-?\d{1,19})"', rest)
    if name == b"rename" or not number:
        return name == b"rename"
    return int(number[1]) <= now_s * _UNITS_OF_A_DEADLINE.get(name, 0)
