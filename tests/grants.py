"""The rights that docs/access.md lists."""

import re

from tests.support import ROOT, version

_SINCE = {"+pexpiretime": (7, 0), "+client|no-touch": (7, 2)}


def _listed(heading, who):
    section = (ROOT / "docs/access.md").read_text().partition(f"## {heading}\n")[2]
    others, cell = re.search(rf"^\| {re.escape(who)} \|([^|]*)\|(.*)\|$", section, re.M).groups()
    rows = filter(None, others.strip().split(", "))
    inherited = (text for row in rows for text in _listed(heading, row))
    return [*inherited, *re.findall(r"`(.+?)`", cell.replace("\\|", "|"))]


def known_to(client, rules):
    return [rule for rule in rules if version(client) >= _SINCE.get(rule, ())]


def limited_url(server, *rows):
    """For a user with only those rows' rules, on a server of the test's own."""
    rules = " ".join(text for row in rows for text in _listed("Redis", row)).split()
    with server.client() as client:
        user = ("few", "reset", "on", ">pw", "resetchannels")
        client.execute_command("ACL", "SETUSER", *user, *known_to(client, rules))
    return server.url.replace("//", "//few:pw@")


def limited_dsn(shop, *rows):
    grants = (text for row in rows for text in _listed("Postgres", row))
    return shop.role(*(g.replace(" role", " {}").replace(" shop", f" {shop.name}") for g in grants))
