"""One rule: the plain server's answer, or an "unknown" or a refusal that names the cause.

With CACHECTL_WRITE_TABLE=1, as `make provider-table` sets it, the docs take each row from here.
"""

import os
import re
import socket

import pytest

from cachectl.sandbox.processes import HOST, free_port, wait_until
from tests.bloom.support import Shop
from tests.managed.matrix import COLUMNS, SETTINGS, Trial
from tests.managed.services import SERVICES, stand_in
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("managed")
PAGE = ROOT / "docs/managed.md"
CAUSE = re.compile(
    "has no |withholds|scripts turned off|takes no more commands|as twemproxy does|just "
    "used|notifications for 0|does not show|does not say"
)
# What cachectl once made up, or advised where nobody can follow it.
INVENTED = re.compile(
    r"maxmemory 0mb|\b0 B (of|with)|No traffic|grant \+|CONFIG SET max|ACL denies"
)
_PLAIN = {}


@pytest.fixture(scope="module")
def backend(shared_sandbox):
    return shared_sandbox.redis(*SETTINGS)


def outcomes(postgres, backend, cachectl, url):
    with Shop(postgres, backend, cachectl) as shop:
        shop.url = url
        return {column: Trial(shop, cachectl).outcome(column) for column in COLUMNS}


def cell(outcome, plain):
    assert not INVENTED.search(outcome.said), outcome.said
    if outcome.answer == plain:
        return "same"
    assert CAUSE.search(outcome.said), outcome
    if outcome.answer is None:
        return "no"
    known = {name: value for name, value in outcome.answer.items() if value is not None}
    assert known == {name: plain[name] for name in known}
    return "part"


@pytest.fixture
def hold_to_the_rule(postgres, backend, cachectl):
    def hold(name, url):
        if not _PLAIN:
            _PLAIN.update(outcomes(postgres, backend, cachectl, backend.url))
        found = outcomes(postgres, backend, cachectl, url)
        assert all(None not in each.answer.values() for each in _PLAIN.values()), _PLAIN
        row = f"| {name} | {' | '.join(cell(found[c], _PLAIN[c].answer) for c in COLUMNS)} |"
        (listed,) = re.findall(rf"(?m)^\| {name} \| (?:same|part|no) \|.*", PAGE.read_text())
        if os.environ.get("CACHECTL_WRITE_TABLE"):
            PAGE.write_text(PAGE.read_text().replace(listed, row))
        else:
            assert row == listed
        assert f"| Stand-in | {' | '.join(COLUMNS)} |" in PAGE.read_text().replace("`", "")

    return hold


# Those that differ most from Redis are in the quick run.
_QUICK = ("ElastiCache Serverless", "Active-Active", "Upstash", "Garnet without Lua", "Envoy")


@pytest.mark.parametrize(
    "name", [n if n in _QUICK else pytest.param(n, marks=pytest.mark.system) for n in SERVICES]
)
def test_every_command_on_a_stand_in(backend, hold_to_the_rule, name):
    with stand_in(backend, name) as service:
        hold_to_the_rule(name, service.url)


@pytest.mark.system
def test_every_command_on_twemproxy(backend, sandbox, hold_to_the_rule, tmp_path):
    port, config = free_port(), tmp_path / "nutcracker.yml"
    config.write_text(
        f'cache:\n  listen: {HOST}:{port}\n  redis: true\n  hash_tag: "{{}}"\n'
        f"  servers:\n   - {HOST}:{backend.port}:1\n"
    )
    stats = ("-a", HOST, "-s", str(free_port()), "-o", str(tmp_path / "log"))
    sandbox.spawn(["nutcracker", "-c", str(config), *stats], os.environ)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    wait_until(listens, "twemproxy")
    hold_to_the_rule("twemproxy", f"redis://{HOST}:{port}/0")
