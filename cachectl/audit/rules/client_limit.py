from cachectl import units
from cachectl.audit import fixes
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings.rule import Finding, Limits, Threshold, Unchecked, Verdicts


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    most = node.max_clients
    if not most:
        yield Unchecked("neither INFO nor CONFIG shows maxclients")
        return
    connected = int(node.info.need("connected_clients"))
    rejected = node.info.number("rejected_connections")
    turned_away = "" if rejected is None else f", and {rejected:,.0f} have been turned away"
    if rejected or connected >= limits["share"] * most:
        yield Finding(
            "critical" if connected >= limits["critical_share"] * most else "warning",
            f"{connected:,} of {most:,} connections are in use{turned_away}.",
            {
                "connected_clients": connected,
                "maxclients": most,
                "rejected": rejected and int(rejected),
            },
            "Give each application's connection pool a maximum. Until then, raise the server's "
            "limit:",
            fixes.configure(node, snapshot, maxclients=2 * most),
        )


RULE = Rule(
    id="client-limit",
    severity="critical",
    what="The server is near its connection limit, or has hit it.",
    why="When the server is slow for a moment, pools with no maximum open more connections. At the "
    "limit nobody new can connect, not even an operator.",
    fix="Give every pool a maximum, so that their sum stays under maxclients.",
    check_node=check_node,
    fields=("connected_clients",),
    thresholds={
        "share": Threshold("80%", units.parse_percent, "of maxclients in use"),
        "critical_share": Threshold("95%", units.parse_percent, "critical from here"),
    },
)
