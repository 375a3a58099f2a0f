"""Serves Prometheus metrics."""

from prometheus_client import CollectorRegistry, start_http_server

from cachectl.errors import CannotFinish


def serve_metrics(registry: CollectorRegistry, host: str, port: int) -> str:
    """Starts a thread, and returns the URL. Port 0 is any free port."""
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise CannotFinish(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"
