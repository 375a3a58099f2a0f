"""Every way to reach a server, and to fail to, through the command line."""

import socket
import threading

import pytest

from cachectl.sandbox.certificates import SERVER_NAME
from cachectl.sandbox.processes import free_port
from tests.support import fill, numbered


@pytest.fixture
def keys_seen(cachectl):
    def audit(*options):
        result = cachectl("audit", "--format", "json", *options)
        assert result.code == 0, result.err
        return result.json["keyspace"]["examined"]

    return audit


def refused(result, code, *phrases):
    assert (result.code, result.out) == (code, "")
    assert len(result.err.splitlines()) <= 2
    for phrase in phrases:
        assert phrase in result.err
    assert "hunter2" not in result.err


def test_redis_cli_flags_and_the_order_of_sources(sandbox, keys_seen, monkeypatch, tmp_path):
    server = sandbox.redis(password="hunter2")
    for db in range(4):
        fill(server.client(db=db), numbered("k:%d", db + 1))
    url = server.url.removesuffix("0")
    (tmp_path / "cachectl.toml").write_text(f'url = "{url}1"')
    assert keys_seen() == 2
    monkeypatch.setenv("REDIS_URL", url + "2")
    assert keys_seen() == 3
    assert keys_seen("-u", url + "3") == 4
    assert keys_seen("-n", "0") == 1
    assert keys_seen("-h", "127.0.0.1", "-p", server.port, "-a", "hunter2", "-n", 1) == 2
    monkeypatch.setenv("REDISCLI_AUTH", "hunter2")
    assert keys_seen("-s", server.socket_path) == 1
    assert keys_seen("-u", f"unix://{server.socket_path}?db=3") == 4


def test_the_environments_password_is_not_sent_to_another_server(sandbox, cachectl, monkeypatch):
    first, second = sandbox.redis(password="hunter2"), sandbox.redis(password="hunter2")
    monkeypatch.setenv("REDIS_URL", first.url)
    refused(cachectl("audit", "-p", second.port), 3, "needs a password")


@pytest.mark.parametrize("form", ["text", "json", "markdown"])
def test_no_report_shows_the_password(sandbox, cachectl, form):
    server = sandbox.redis(password="hunter2")
    fill(server.client(), numbered("lock:%d", 20))
    result = cachectl("audit", "-u", server.url, "--format", form)
    assert "rejitter" in result.out
    assert "hunter2" not in result.words


def test_wrong_logins(sandbox, cachectl):
    server = sandbox.redis(password="right")
    refused(cachectl("audit", "-p", server.port, "-a", "hunter2"), 3, "rejected the user name")
    refused(cachectl("audit", "-u", f"redis://hunter2@127.0.0.1:{server.port}"), 3, "colon")
    refused(cachectl("audit", "-u", server.url, "-n", 99), 2, "database 99")
    refused(cachectl("audit", f"redis://:hunter2@127.0.0.1:{server.port}"), 2, "extra argument")
    refused(cachectl("audit", "-u", ""), 2, "-u is empty")


def test_tls(sandbox, cachectl, keys_seen):
    server, files = sandbox.redis(tls=True), sandbox.certificates
    fill(server.client(), ["a:1"])
    refused(cachectl("audit", "-u", server.url), 3, "--cacert")
    assert keys_seen("-u", server.url, "--cacert", files.ca) == 1
    assert keys_seen("-p", server.port, "--tls", "--insecure") == 1
    trusted = ("-u", server.url, "--cacert", files.ca)
    assert keys_seen(*trusted, "--sni", SERVER_NAME) == 1
    refused(cachectl("audit", *trusted, "--sni", "other.test"), 3, "--sni")
    refused(cachectl("audit", "-p", server.port), 3, "--tls")
    refused(cachectl("audit", "-u", server.url, "--cacert", "absent.pem"), 2, "no file absent.pem")
    refused(cachectl("audit", "-u", server.url, "--cacert", files.key), 2, "not a readable PEM")
    server.client().config_set("tls-auth-clients", "yes")
    refused(cachectl("audit", *trusted), 3, "--cert")
    assert keys_seen(*trusted, "--cert", files.cert, "--key", files.key) == 1


def test_tls_to_a_plain_port(server, cachectl):
    refused(cachectl("audit", "-p", server.port, "--tls", "--timeout", "300ms"), 3, "use TLS")


def test_down_and_frozen(server, cachectl, tmp_path):
    refused(cachectl("audit", "-p", free_port()), 3, "connection refused")
    refused(cachectl("audit", "-s", tmp_path / "none.sock"), 3, "no such file")
    server.freeze()
    refused(cachectl("audit", "-u", server.url, "--timeout", "200ms"), 3, "did not answer")


def test_a_port_that_is_not_redis(cachectl):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def answer():
            with listener.accept()[0] as peer:
                peer.recv(1000)
                peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer, daemon=True).start()
        refused(cachectl("audit", "-p", listener.getsockname()[1]), 3, "Redis protocol")


def test_sentinel(sandbox, cachectl, keys_seen):
    group = sandbox.sentinel(password="hunter2")
    fill(group.primary.client(), numbered("k:%d", 5))
    assert keys_seen("-u", group.url) == 5
    assert keys_seen("-u", group.url.replace("@", f"@127.0.0.1:{free_port()},")) == 5
    refused(cachectl("audit", "-u", group.url.replace("/cache/", "/cach/")), 2, "mean 'cache'")
    refused(cachectl("audit", "-p", group.sentinel.port), 2, "redis+sentinel://", "/cache/0")
