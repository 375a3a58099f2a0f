"""A figure that a server does not give is unknown, and what it hides does no harm."""

import datetime
import ssl
from dataclasses import replace

import pytest

from cachectl.audit.data import audit_data
from cachectl.audit.document import audit_document
from cachectl.audit.judge import judge
from cachectl.audit.metrics import AuditMetrics
from cachectl.client import Cache, SetupError
from cachectl.config import Config
from cachectl.errors import CannotFinish
from cachectl.keynames.masking import mask
from cachectl.protocol.address import Tls
from cachectl.protocol.connecting import tls_context
from cachectl.report.exporter import metrics_text
from cachectl.sandbox.processes import wait_until
from cachectl.servers.http import HttpOptions
from cachectl.servers.info import Info
from tests.audit.snapshots import HEALTHY_INFO, snapshot
from tests.audit.test_rules import FAULTS
from tests.client.support import CALM
from tests.follow.support import Stepped, cache, cached, install
from tests.managed.services import certificates, stand_in
from tests.managed.stand_in import StandIn, Ways
from tests.support import fill, numbered
from tests.traffic.load import Load


def test_a_figure_is_none_unless_it_was_given():
    info = Info.parse(b"maxmemory:0\r\nused_memory:0\r\nrun_id:0\r\na:-nan\r\nb:n/a\r\nc:1.5%\r\n")
    names = ("maxmemory", "used_memory", "run_id", "a", "b", "c", "absent")
    assert [info.number(name) for name in names] == [0, None, None, None, None, 1.5, None]


def without(subject, *names):
    def less(info):
        return Info({name: text for name, text in info.fields.items() if name not in names})

    return replace(subject, nodes=tuple(replace(n, info=less(n.info)) for n in subject.nodes))


@pytest.mark.parametrize("name", HEALTHY_INFO)
def test_a_missing_field_makes_no_finding_and_hides_none(name):
    today = datetime.date.today()
    assert not judge(without(snapshot(), name), Config(), today).findings
    for rule, *_, subject in FAULTS:
        audit = judge(without(subject, name), Config(), today)
        audit_data(audit, mask)
        audit_document(audit, mask)
        AuditMetrics().set(audit)
        assert rule in {each.rule for each in (*audit.findings, *audit.unchecked)}


def test_metrics_leave_out_what_is_unknown():
    metrics = AuditMetrics()
    metrics.set(judge(without(snapshot(), "maxmemory"), Config(), datetime.date.today()))
    assert "used_memory_bytes" in metrics_text(metrics)
    assert "maxmemory_bytes" not in metrics_text(metrics)


def test_with_no_figures_the_librarys_counters_still_tell(server, cachectl):
    with stand_in(server, "ElastiCache Serverless") as service:
        library = Cache(service.url, publish_interval=0.05, **CALM)
        library.get_or_load("a:1", lambda: 1, 60, family="a:*")
        wait_until(lambda: server.client().exists("cachectl:clients"), "a report")
        where = ("-u", service.url, "--duration", 0.1)
        rates = cachectl("hitrate", *where, "--format", "json").json
        assert rates["server"] == {"hits": None, "misses": None, "hit_rate": None}
        assert "server_hits" not in cachectl("hitrate", *where, "--format", "prometheus").out
        said = cachectl("top", *where).words
        assert "Memory unknown. Evicted unknown, expired unknown. Commands unknown," in said
        library.close()


@pytest.mark.parametrize(
    ("ways", "method", "why"),
    [
        (Ways(deaf_monitor=True), "info", "a MONITOR connection takes no more commands"),
        (Ways(announces_misses=False), "estimated", "misses but sent notifications for 0"),
        (Ways(info={"keyspace_hits": None}), "estimated", "no totals"),
    ],
)
def test_exact_only_when_the_totals_agree(server, cachectl, ways, method, why):
    client = server.client()
    client.set("a:1", 1)
    reads = Load(lambda: client.mget(["a:1", "a:2"] * 10), least_steps=20)
    with StandIn(server, ways) as service, reads:
        observe = ("--duration", 0.3, "--max-load", 100, "-y", "--format", "json")
        report = cachectl("hitrate", "-u", service.url, *observe).json
    assert (report["method"], why in " ".join(report["notes"])) == (method, True)
    rate = report["families"][0]["hit_rate"] if report["families"] else report["server"]["hit_rate"]
    assert rate == pytest.approx(0.5, abs=0.1)
    assert client.config_get("notify-keyspace-events") == {"notify-keyspace-events": ""}


def test_lost_writes_are_swept_where_nothing_names_the_process(shop):
    shop.url = shop.enter_context(stand_in(shop.server, "ElastiCache Serverless")).url
    install(shop, "--evict", "user:{id}")
    follower = Stepped(shop)
    follower.check()
    shop.sql("UPDATE users SET plan = 'paid' WHERE id = 1")
    follower.check()
    # A replica that was behind takes over, and the proxy stays connected.
    shop.redis.flushall()
    cache(shop, "user:1")
    with pytest.raises(CannotFinish, match="has lost writes"):
        follower.check()
    follower.reconnect()
    follower.check()
    assert cached(shop) == set()


def test_a_certificate_with_no_key_identifier_connects_and_is_still_verified(
    server, cachectl, tmp_path, monkeypatch
):
    usual = ssl.create_default_context

    def as_on_python_3_13(**options):
        context = usual(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_on_python_3_13)
    stranger = certificates(tmp_path, "no key identifier")
    with stand_in(server, "Memorystore for Redis") as service:
        assert cachectl("audit", "-u", service.url).code == 0
        Cache(service.url, **CALM).check()
        for wrong in (("--cacert", stranger.ca), ("--sni", "other")):
            assert (
                "cannot verify the certificate" in cachectl("audit", "-u", service.url, *wrong).err
            )
    for context in (tls_context(Tls()), HttpOptions().tls()):
        assert not context.verify_flags & ssl.VERIFY_X509_STRICT
        assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)


def test_a_self_signed_certificate_is_refused_with_a_way_on(server, cachectl):
    with stand_in(server, "Heroku") as service:
        result = cachectl("audit", "-u", service.url.partition("?")[0])
    assert (result.code, "--insecure" in result.err) == (3, True)


@pytest.mark.parametrize(
    ("ways", "why"),
    [
        (Ways("eval evalsha", "ERR This instance has Lua scripting support disabled"), "--lua"),
        (Ways("get", "ERR max requests limit exceeded. Limit: 500000"), "no commands left"),
    ],
)
def test_the_library_says_why_it_caches_nothing(server, ways, why):
    fill(server.client(), numbered("b:%d", 1))
    with StandIn(server, ways) as service:
        library = Cache(service.url, **CALM)
        assert library.get_or_load("a:1", lambda: 1, 60) == 1
        assert why in library.stats().setup_fault
        with pytest.raises(SetupError, match=why):
            library.check()
        library.close()
