"""How much memory a cache needs."""

import math
from dataclasses import dataclass, field

from cachectl.audit.eviction import SLACK, is_harmless
from cachectl.audit.fixes import megabytes
from cachectl.audit.judge import Audit
from cachectl.errors import CannotFinish
from cachectl.findings.fix_lines import undecided
from cachectl.protocol.providers import Provider
from cachectl.report.model import Block, Code, Document, Heading, Paragraph, Table
from cachectl.traffic.curve.document import curve_blocks, curve_data
from cachectl.traffic.curve.result import Curve
from cachectl.units import plural

KEY_OVERHEAD_BYTES = 48
ALLOCATOR = 1.25
_MOST_FAMILIES = 12


@dataclass(frozen=True)
class Demand:
    """What the keys need, before any headroom."""

    keys: int
    raw_bytes: float
    stored_bytes: float
    steps: list[tuple[str, str, float]]  # what, the arithmetic, and the bytes
    notes: list[str] = field(default_factory=list)
    # Of a live server, each with its reason: the limit if it does not grow, and the least.
    present_limit: tuple[float, str] | None = None
    least_limit: tuple[float, str] = (0, "")
    kinds: dict[str, str] = field(default_factory=dict)  # by step
    shards: int = 1  # that there are already
    turns_eviction_on: bool = False  # a first limit would, under a policy that can do harm
    provider: Provider | None = None


@dataclass(frozen=True)
class Sizing:
    demand: Demand
    growth: float | None
    headroom: float
    shard_bytes: float
    curve: Curve | None = None

    @property
    def limit(self) -> tuple[float, str]:
        demand = self.demand
        if self.growth is None and demand.present_limit:
            return demand.present_limit
        return max(
            (demand.stored_bytes * self.factor, f"× {self.factor:g} for growth"), demand.least_limit
        )

    @property
    def factor(self) -> float:
        return self.growth or 1

    @property
    def maxmemory_bytes(self) -> float:
        return self.limit[0]

    @property
    def ram_bytes(self) -> float:
        return self.maxmemory_bytes * self.headroom

    @property
    def shards(self) -> int:
        return max(math.ceil(self.maxmemory_bytes / self.shard_bytes), self.demand.shards)


def decimal(size_bytes: float) -> str:
    """Machines are sold in gigabytes."""
    unit, size = next((u for u in (("TB", 1e12), ("GB", 1e9)) if size_bytes >= u[1]), ("MB", 1e6))
    return f"{size_bytes / size:,.2f} {unit}"


def from_numbers(keys: int, key_bytes: int, value_bytes: int) -> Demand:
    raw = keys * (key_bytes + value_bytes + KEY_OVERHEAD_BYTES)
    each = f"{key_bytes:,} + {value_bytes:,} + {KEY_OVERHEAD_BYTES} B of overhead"
    steps = [
        ("Raw data", f"{keys:,} × ({each})", float(raw)),
        ("As stored", f"× {ALLOCATOR} for the allocator", raw * ALLOCATOR),
    ]
    note = "Real keys can take more than this formula says; measure a server if you have one."
    return Demand(keys, raw, raw * ALLOCATOR, steps, [note])


def from_server(audit: Audit) -> Demand:
    """Measured sizes already hold the allocator's rounding."""
    nodes, keyspace = audit.snapshot.nodes, audit.snapshot.keyspace
    if problem := nodes[0].missing.get("info") or nodes[0].info.lacks("used_memory"):
        raise CannotFinish(
            f"cannot measure the server: {problem}", "Give --keys, --key-bytes and --value-bytes."
        )
    if not keyspace.keys:
        raise CannotFinish(
            "this database holds no keys to measure", "Give --keys, --key-bytes and --value-bytes."
        )
    infos = [node.info for node in nodes]
    used = sum(info.need("used_memory") - info.buffer_bytes for info in infos)
    steps = [
        (stats.pattern, f"{stats.keys:,} × {stats.bytes / stats.keys:,.0f} B", float(stats.bytes))
        for stats in keyspace.families[:_MOST_FAMILIES]
        if stats.bytes
    ]
    listed = sum(size for _, _, size in steps)
    total = max(used, listed)
    steps += [("The rest", "other keys and databases, and Redis itself", total - listed)]
    notes = ["The families' sizes are from a sample."] if keyspace.weight > 1 else []
    notes += [
        f"The total is complete, but the sizes by family are not: {gap}." for gap in keyspace.gaps
    ]
    if problem := infos[0].lacks("maxmemory"):
        notes.append(f"Today's limit is unknown, and may be enough: {problem}.")
    if any(info.number("evicted_keys") for info in infos):
        notes.append(
            "This server has evicted keys, so the application may need more memory than is in use "
            "now."
        )
    return Demand(
        keyspace.keys,
        total,
        total,
        [*steps, ("As stored", "measured", total)],
        notes,
        *_limits(audit),
        kinds={stats.pattern: stats.family.kind for stats in keyspace.families},
        shards=len(nodes),
        turns_eviction_on=any(
            node.info.number("maxmemory") == 0 and not is_harmless(audit.snapshot, node.reach)
            for node in nodes
        ),
        provider=audit.snapshot.paste.provider,
    )


def _limits(audit: Audit) -> tuple[tuple[float, str], tuple[float, str]]:
    """Each shard gets the same limit, so the fullest one decides."""
    nodes = audit.snapshot.nodes
    in_use = len(nodes) * max(node.used_bytes for node in nodes)
    least = SLACK * in_use, f"{SLACK} × what is in use"
    if any("maxmemory" not in node.info for node in nodes):
        return least, least
    advice = [(f.limit_bytes, f.rule) for f in audit.findings if f.limit_bytes]
    if advice:
        limit, rule = max(advice)
        advised = len(nodes) * limit, f"as audit advises ({rule})"
        outgrown = all(0 < node.limit_bytes < limit for node in nodes)
        return advised, advised if outgrown else least
    best = audit.snapshot.curve.worth_buying if audit.snapshot.curve else None
    if best and best.factor > 1:
        measured = (
            float(best.maxmemory_bytes),
            f"{best.factor:g}× today's limit, from the predicted hit rates",
        )
        return measured, measured
    today = len(nodes) * max(node.limit_bytes for node in nodes)
    return (
        max(today, in_use),
        "today's limit, which audit finds enough",
    ) if today else least, least


def sizing_data(sizing: Sizing) -> dict[str, object]:
    return {
        "command": "size",
        "keys": round(sizing.demand.keys * sizing.factor),
        "growth": sizing.factor,
        "raw_bytes": round(sizing.demand.raw_bytes * sizing.factor),
        "maxmemory_bytes": round(sizing.maxmemory_bytes),
        "ram_bytes": round(sizing.ram_bytes),
        "shards": sizing.shards,
        "steps": [
            {"step": step, "kind": sizing.demand.kinds.get(step), "how": how, "bytes": round(size)}
            for step, how, size in _steps(sizing)
        ],
        "notes": sizing.demand.notes,
        **(curve_data(sizing.curve) if sizing.curve else {}),
    }


def _steps(sizing: Sizing) -> list[tuple[str, str, float]]:
    room = f"× {sizing.headroom:g} for fragmentation, forks and buffers"
    return [
        *sizing.demand.steps,
        ("maxmemory", sizing.limit[1], sizing.maxmemory_bytes),
        ("RAM", room, sizing.ram_bytes),
    ]


def sizing_document(sizing: Sizing) -> Document:
    shards, each = sizing.shards, sizing.maxmemory_bytes / sizing.shards
    machines = "One machine" if shards == 1 else f"{plural(shards, 'shard')}, each"
    kinds = sizing.demand.kinds
    rows = [
        (f"{step} ({kinds[step]})" if step in kinds else step, how, decimal(size))
        for step, how, size in _steps(sizing)
    ]
    limit = [f"maxmemory {megabytes(each)}"]
    if provider := sizing.demand.provider:
        limit = [provider.setting("maxmemory", megabytes(each))]
    if sizing.demand.turns_eviction_on:
        limit = undecided(
            "Setting a limit turns eviction on, so first apply the fixes from cachectl audit. "
            "Then:",
            limit,
        )
    blocks: list[Block] = [
        Paragraph(f"{machines} with {decimal(sizing.ram_bytes / shards)} of RAM, and:"),
        Code(limit),
        Table(("Step", "Arithmetic", "Size"), rows, 2),
        Paragraph(
            f"A shard holds at most {decimal(sizing.shard_bytes)} (--shard-size), to keep forks "
            "and resyncs short. Each replica needs the same RAM again.",
            "quiet",
        ),
        *(Paragraph(note, "quiet") for note in sizing.demand.notes),
    ]
    if sizing.curve:
        blocks = [*curve_blocks(sizing.curve), Heading("What to set"), *blocks]
    return Document(f"Memory for {plural(sizing.demand.keys * sizing.factor, 'key')}", blocks)
