"""A small site whose pages a test writes, and a real nginx to put in front of it."""

import os
import shutil
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cachectl.sandbox.binaries import install
from cachectl.sandbox.processes import HOST, free_port, wait_until


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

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

    def listens():
        with suppress(OSError), socket.create_connection((HOST, port)):
            return True

    wait_until(listens, "nginx")
    return f"http://{HOST}:{port}"


def caching(origin, more=""):
    return (
        f"location / {{ proxy_pass {origin}; proxy_cache pages; {more} "
        "add_header X-Cache-Status $upstream_cache_status; }"
    )
