"""The whole way, from a prediction to the checklist, with Rails' cache and with Keyv."""

import contextlib
import itertools
import json
import shutil
import statistics
from pathlib import Path

import pytest

from cachectl.sandbox.processes import HOST, free_port, wait_until
from tests.coldstart.test_evidence import GATES, gate
from tests.traffic.load import Load
from tests.values.make_samples import NODE_MODULES
from tests.web import visit

pytestmark = pytest.mark.system
PROGRAMS = Path(__file__).parent / "programs"
COMMANDS = {"Ruby": ("ruby", "rails.rb"), "JavaScript": ("node", "keyv.cjs")}


def start(sandbox, server, language, *more):
    (program, file), port = COMMANDS[language], free_port()
    command = [shutil.which(program), PROGRAMS / file, server.url, str(port), *more]
    sandbox.spawn(command, NODE_MODULES)

    def answers():
        with contextlib.suppress(OSError):
            return visit(f"http://{HOST}:{port}/loads")

    wait_until(answers, program)
    return f"http://{HOST}:{port}"


def loads(site):
    return json.loads(visit(site + "/loads")[1])


@pytest.mark.parametrize(("language", "more"), [("Ruby", ["5"]), ("JavaScript", [])])
def test_predict_flush_warm_and_advise(sandbox, server, cachectl, language, more):
    site, turns = start(sandbox, server, language, *more), itertools.count()
    on = ("-u", server.url, "-y", "--max-load", 100, "--format", "json")

    def visitor():
        visit(f"{site}/users/{next(turns) // 3}")

    with Load(visitor, least_steps=10), Load(visitor), Load(visitor):
        (family,) = cachectl("cold-start", *on, "--duration", 3, "--save", "k").json["families"]
        findings = cachectl("audit", *on, "--observe", 3).json["findings"]
    assert family["load_seconds"] == pytest.approx(statistics.median(loads(site)), rel=0.1)
    assert (family["shared_loads"] < 0.2, family["shared_loads_from"]) == (True, "traffic")
    (fix,) = (each["fix"] for each in findings if each["rule"] == "stampede")
    assert fix.startswith(f"# In the {language} application")

    server.client().flushall()
    before = len(loads(site))
    done = cachectl("warm", "k", "--key", "user:{id}", "--http", site + "/users/{id}", *on).json
    for key in server.client().scan_iter():
        visit(f"{site}/users/{key.decode().partition(':')[2]}")
    assert done["warmed"] == len(loads(site)) - before == server.client().dbsize() > 5


@pytest.mark.parametrize(
    ("language", "more", "statuses"),
    [
        ("Ruby", ["0.1"], ["fail", "pass", "pass"]),  # Rails caches nil, and has no lock
        ("JavaScript", [], ["fail", "unknown", "fail"]),  # Redis cannot show a load with no store
        ("JavaScript", ["careful"], ["pass", "pass", "pass"]),
    ],
)
def test_the_gates_need_no_attestation(sandbox, server, cachectl, language, more, statuses):
    url = start(sandbox, server, language, *more) + "/users/{id}"
    words = [word for scenario in GATES for word in ("--scenario", scenario)]
    words += ["--processes", 1, "--concurrency", 20, "--rate", 30, "--evict", "user:{id}", "-y"]
    done = cachectl("stampede-test", "--http", url, "-u", server.url, *words, "--format", "json")
    Path("run.json").write_text(done.out)
    gates = [gate(cachectl, server, scenario, "run.json") for scenario in GATES]
    assert [each["status"] for each in gates] == statuses, [each["reason"] for each in gates]
