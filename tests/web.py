"""A small site whose pages a test writes, and a real nginx or Varnish to put in front of it."""

import os
import shutil
import socket
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from cachectl.sandbox.binaries import install
from cachectl.sandbox.processes import HOST, free_port, wait_until


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True  # or each body waits 40 ms for its headers to be acknowledged

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        status, headers, body = self.server.page(self)
        self.send_response(status)
        for name, value in headers.items():
            for each in value if isinstance(value, list) else [value]:
                self.send_header(name, each)
        if isinstance(body, bytes):
            self.send_header("Content-Length", len(body))
        self.end_headers()
        for piece in [body] if isinstance(body, bytes) else body:
            self.wfile.write(piece)

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    """`page` takes the request, and returns a status, headers and a body."""

    request_queue_size = 1024

    def __init__(self, page):
        super().__init__((HOST, 0), _Handler)
        self.page, self.requests, self.url = page, [], f"http://{HOST}:{self.server_port}"

    def handle_error(self, *_):
        pass  # a client that has read enough hangs up


@contextmanager
def serving(page, tls=None):
    with Site(page) as site:
        if tls:
            site.socket = tls.wrap_socket(site.socket, server_side=True)
            site.url = site.url.replace(f"http://{HOST}", "https://localhost")
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield site
        site.shutdown()


_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
{user}
events {{ worker_connections 4000; }}
http {{
    access_log off; keepalive_requests 1000000;
    client_body_temp_path t1; proxy_temp_path t2; fastcgi_temp_path t3;
    uwsgi_temp_path t4; scgi_temp_path t5;
    proxy_cache_path cache keys_zone=pages:1m;
    server {{ listen {host}:{port} backlog=2048; {server} }}
}}
"""


def nginx(sandbox, folder, server):
    """Its URL. `server` is the inside of its server block."""
    port, folder = free_port(), folder / f"nginx-{len(list(folder.iterdir()))}"
    folder.mkdir()
    user = "user root;" * (os.geteuid() == 0)
    (folder / "nginx.conf").write_text(
        _CONFIG.format(user=user, host=HOST, port=port, server=server)
    )
    program = shutil.which("nginx") or install("nginx") / "nginx"
    sandbox.spawn([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"], {})
    return _once_listening(port, "nginx")


def varnish(sandbox, origin, vcl=""):
    """Its URL. `vcl` comes before the built-in rules."""
    program = shutil.which("varnishd")
    assert program, "install Varnish"
    port, (host, origin_port) = free_port(), origin.removeprefix("http://").split(":")
    # The sandbox starts it in a folder of its own, and it compiles its rules with the C compiler.
    start = 'printf %s "$1" >site.vcl; shift; exec "$@" -n "$PWD/work" -f "$PWD/site.vcl"'
    rules = f'vcl 4.1; backend site {{ .host = "{host}"; .port = "{origin_port}"; }} {vcl}'
    options = ["-F", "-j", "none", "-T", "none", "-s", "malloc,32m", "-a", f"{HOST}:{port}"]
    sandbox.spawn(["/bin/sh", "-c", start, "sh", rules, program, *options], {})
    return _once_listening(port, "Varnish")


def _once_listening(port, name):
    def listens():
        with suppress(OSError), socket.create_connection((HOST, port)):
            return True

    wait_until(listens, name)
    return f"http://{HOST}:{port}"


def visit(url, headers=()):
    """The status and the body, by a client that shares nothing with cachectl's."""
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc, timeout=30)) as connection:
        connection.request("GET", url.partition(parts.netloc)[2] or "/", headers=dict(headers))
        response = connection.getresponse()
        return response.status, response.read()


def caching(origin, more=""):
    return (
        f"location / {{ proxy_pass {origin}; proxy_cache pages; {more} "
        "add_header X-Cache-Status $upstream_cache_status; }"
    )
