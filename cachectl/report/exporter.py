"""Serves and prints Prometheus metrics."""

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.registry import Collector

from cachectl.errors import CannotFinish


def registry_of(*collectors: Collector) -> CollectorRegistry:
    registry = CollectorRegistry()
    for collector in collectors:
        registry.register(collector)
    return registry


def metrics_text(*collectors: Collector) -> str:
    return generate_latest(registry_of(*collectors)).decode()


def serve_metrics(registry: CollectorRegistry, host: str, port: int) -> str:
    """Starts a thread, and returns the URL. Port 0 is any free port."""
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise CannotFinish(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"
