from cachectl.audit import fixes
from cachectl.audit.rule import Rule
from cachectl.audit.snapshot import NodeSnapshot, Snapshot
from cachectl.findings import fix_lines
from cachectl.findings.rule import Finding, Limits, Unchecked, Verdicts

_LOOPBACK = ("127.", "::1", "localhost")


def check_node(node: NodeSnapshot, snapshot: Snapshot, limits: Limits) -> Verdicts:
    if not node.open_to_anyone:
        return
    if node.reached_locally:
        if "bind" not in node.config:
            why = node.missing.get("config", "CONFIG does not show bind")
            yield Unchecked(
                "the server needs no password, and cachectl cannot tell whether other machines can "
                f"reach it: {why}"
            )
            return
        addresses = node.config["bind"].replace("-", "").split() or ["*"]
        private = all(address.startswith(_LOOPBACK) for address in addresses)
        # Before Redis 7, any bind directive turns protected mode off.
        overridden = node.config["bind"] and node.info.text("redis_version").startswith("6.")
        if private or (node.config.get("protected-mode") == "yes" and not overridden):
            return
    (require,) = fixes.configure(node, snapshot, requirepass="PASSWORD")
    if require.startswith("redis-cli"):
        require = require.removesuffix("PASSWORD") + '"${REDIS_PASSWORD:?}"'
    yield Finding(
        "warning",
        "The server answers other machines without a password.",
        {"bind": node.config.get("bind"), "protected_mode": node.config.get("protected-mode")},
        "Whoever reaches the port can read or poison the cache.",
        fix_lines.undecided(
            "Does every application and replica send the password yet? If so:",
            [require],
        ),
    )


RULE = Rule(
    id="open-access",
    severity="warning",
    what="Other machines can use the server without a password.",
    why="Cached sessions and personal data can be read, and values that the application trusts "
    "can be replaced. A server that only its own machine can reach is not reported.",
    fix="Require a password or ACL users, and bind to private addresses only.",
    check_node=check_node,
    parts=("access",),
)
