import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from cachectl.cli.main import run
from cachectl.sandbox import Sandbox
from tests.support import LOGICAL, Result

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# No test may reach the developer's own servers.
_ADDRESSES = ("REDIS_URL", "REDISCLI_AUTH", "CACHECTL_PASSWORD_COMMAND", "DATABASE_URL")
for name in list(os.environ):
    if name.startswith("PG") or name in _ADDRESSES:
        del os.environ[name]

# A shell's background job ignores Ctrl-C, and the commands that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    """Keeps config files and journals, the developer's and the tests', apart."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def cachectl(capsys, monkeypatch):
    """Runs a command in this process. `tests.support.spawn` runs one in its own."""
    monkeypatch.setenv("CACHECTL_TRACEBACK", "1")

    def invoke(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        return Result(code, *capsys.readouterr())

    return invoke


@pytest.fixture
def sandbox():
    with Sandbox() as box:
        yield box


@pytest.fixture
def server(sandbox):
    """A new standalone Redis."""
    return sandbox.redis()


@pytest.fixture(scope="session")
def shared_sandbox():
    with Sandbox() as box:
        yield box


@pytest.fixture(scope="session")
def shared_cluster(shared_sandbox):
    return shared_sandbox.cluster(replicas=1)


@pytest.fixture
def cluster(shared_cluster):
    """An emptied cluster of three shards and one replica. A test that breaks one starts its own."""
    for node in shared_cluster.primaries:
        with node.client() as client:
            client.flushall()
    return shared_cluster


@pytest.fixture(scope="session")
def postgres(shared_sandbox):
    return shared_sandbox.postgres(*LOGICAL)
