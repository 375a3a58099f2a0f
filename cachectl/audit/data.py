"""An audit as JSON data, in raw units."""

import datetime
from dataclasses import asdict

from cachectl.audit.judge import Audit
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.data import assessment_data
from cachectl.keynames.masking import ShowKey
from cachectl.keyspace.summary import ExaminedKey, FamilySummary, Keyspace
from cachectl.report.model import CHART_COLUMNS
from cachectl.traffic.curve.document import curve_data
from cachectl.traffic.document import traffic_data

_LISTED_KEYS = 20
_INFO_NUMBERS = (
    "uptime_in_seconds used_memory used_memory_rss maxmemory total_system_memory "
    "mem_fragmentation_ratio allocator_frag_ratio allocator_frag_bytes evicted_keys "
    "keyspace_hits keyspace_misses connected_clients blocked_clients connected_slaves"
)


def audit_data(audit: Audit, show_key: ShowKey) -> dict[str, object]:
    snapshot = audit.snapshot
    traffic = snapshot.shown_traffic
    taken = datetime.datetime.fromtimestamp(snapshot.keyspace.forecast.origin_s, datetime.UTC)
    return {
        "command": "audit",
        "taken_at": taken.isoformat(),
        "seconds": round(snapshot.took_s, 3),
        "partial": bool(snapshot.keyspace.gaps),
        **assessment_data(audit),
        "keyspace": _keyspace(snapshot, show_key),
        "traffic": traffic and traffic_data(traffic, show_key),
        **(curve_data(snapshot.curve) if snapshot.curve else {}),
        "server": {
            "url": snapshot.source,
            "provider": snapshot.paste.provider and snapshot.paste.provider.id,
            "mode": snapshot.mode,
            "db": snapshot.db,
            "other_databases": snapshot.other_databases(),
            "nodes": [] if snapshot.dump else [_node(node) for node in snapshot.nodes],
            "unreachable": [str(endpoint) for endpoint in snapshot.unreachable],
        },
    }


def _keyspace(snapshot: Snapshot, show_key: ShowKey) -> dict[str, object]:
    keyspace, forecast = snapshot.keyspace, snapshot.keyspace.forecast

    def listed(key: ExaminedKey) -> dict[str, object]:
        facts = {"type": key.type, "bytes": key.bytes, "frequency": key.frequency}
        return {"key": show_key(key.name, key.pattern), "family": key.pattern, **facts}

    return {
        "keys": keyspace.keys,
        "examined": keyspace.examined,
        "complete": keyspace.complete,
        "sampled": keyspace.weight > 1,
        "without_ttl": snapshot.keys_without_ttl,
        **{why: keyspace.skipped.get(why, 0) for why in ("vanished", "denied", "moved", "refused")},
        "gaps": keyspace.gaps,
        "unavailable": keyspace.missing,
        "families": [_family(stats, keyspace) for stats in keyspace.families],
        "biggest": [listed(key) for key in keyspace.biggest[:_LISTED_KEYS]],
        "hottest": [listed(key) for key in keyspace.hottest[:_LISTED_KEYS]],
        "forecast": {
            "peak_per_second": forecast.peak_per_s,
            "later": round(forecast.observed_later * forecast.weight),
            "spans": [
                {
                    "from_seconds": span.from_s,
                    "to_seconds": span.to_s,
                    "keys": span.keys,
                    "peak_per_second": span.peak_per_s,
                }
                for span in forecast.log_spans(CHART_COLUMNS)
                if span.keys
            ],
        },
    }


def _family(stats: FamilySummary, keyspace: Keyspace) -> dict[str, object]:
    return {
        "pattern": stats.pattern,
        "kind": stats.family.kind,
        "kind_evidence": stats.family.evidence,
        "droppable": stats.family.droppable,
        "role": stats.family.role.value,
        "keys": stats.keys,
        "keys_margin": keyspace.margin(stats.keys),
        "examined": stats.examined,
        "bytes": stats.bytes,
        "without_ttl": stats.without_ttl,
        "types": stats.types,
        "inner_expiry": stats.inner_expiry and stats.inner_expiry.format,
        "ttl_seconds": stats.ttl_s and asdict(stats.ttl_s),
        "idle_seconds": stats.idle_s and asdict(stats.idle_s),
    }


def _node(node: NodeSnapshot) -> dict[str, object]:
    numbers = {name: node.info.number(name) for name in _INFO_NUMBERS.split()}
    return {
        "address": str(node.endpoint),
        "product": node.info.product,
        "role": node.info.text("role") or None,
        "maxmemory_policy": node.policy or None,
        **{name: int(n) if n.is_integer() else n for name, n in numbers.items() if n is not None},
        "hit_rate": node.hit_rate,
        "round_trip_seconds": round(node.round_trip_s, 6),
        "commands": [
            {
                "command": each.command,
                "calls": each.calls,
                "p50_seconds": each.p50_s,
                "p99_seconds": each.p99_s,
                "p999_seconds": each.p999_s,
            }
            for each in node.latencies()
        ],
    }
