from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import Snapshot
from cachectl.findings.rule import Finding, Limits, Unchecked, Verdicts
from cachectl.units import plural


def check(snapshot: Snapshot, limits: Limits) -> Verdicts:
    if snapshot.dump:
        yield Unchecked(snapshot.nodes[0].missing["cluster"])
    if snapshot.mode != "cluster":
        return
    states = [node.cluster for node in snapshot.nodes]
    failed = int(max(s.sum_of_shown("cluster_slots_fail", "cluster_slots_pfail") for s in states))
    down = [str(endpoint) for endpoint in snapshot.unreachable]
    problems = [
        *([f"{', '.join(down)} cannot be reached"] if down else []),
        *([f"{plural(failed, 'slot')} are on failing nodes"] if failed else []),
    ]
    if snapshot.unassigned_slots:
        problems.append(f"{snapshot.unassigned_slots:,} slots have no shard")
    if any(s.text("cluster_state") == "fail" for s in states):
        problems.append("its state is 'fail'")
    if problems:
        yield Finding(
            "critical",
            f"The cluster is not whole: {'; '.join(problems)}.",
            {"unreachable": down, "failing_slots": failed, "unassigned": snapshot.unassigned_slots},
            "Reads of those slots go to the database. Restart the failed node, or run CLUSTER "
            "FAILOVER FORCE on its replica. To see which node failed:",
            [snapshot.paste.redis_cli(snapshot.nodes[0].endpoint, "CLUSTER", "NODES")],
        )
    else:
        yield from (
            Unchecked(n.missing["cluster"]) for n in snapshot.nodes if "cluster" in n.missing
        )


RULE = Rule(
    id="cluster-state",
    severity="critical",
    what="A shard is down, or some slots are not served.",
    why="By default the whole cluster stops answering when any slot is uncovered.",
    fix="Bring the node back or promote its replica, and give every primary a replica. For a "
    "cache, set cluster-require-full-coverage to no, so that the other shards keep serving.",
    check=check,
)
