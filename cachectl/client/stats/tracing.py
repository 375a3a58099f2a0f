"""OpenTelemetry spans, if the application has set it up. They hold no key and no value."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from cachectl import __version__


class Tracing:
    def __init__(self) -> None:
        self.tracer: Any = None

    def is_on(self) -> bool:
        """Asked again until it is, since a cache is often made before the tracer provider."""
        trace: Any = None if self.tracer else sys.modules.get("opentelemetry.trace")
        # Many packages import it and set no provider. Its own function takes 2 µs to say so.
        if trace and getattr(trace, "_TRACER_PROVIDER", True):
            with contextlib.suppress(AttributeError):  # another thread is still importing it
                provider = trace.get_tracer_provider()
                if not isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
                    self.tracer = provider.get_tracer("cachectl.client", __version__)
        return self.tracer is not None

    @contextlib.contextmanager
    def span(self, verb: str, families: Iterable[str]) -> Iterator[dict[str, Any]]:
        """Gives a dict for the attributes that are known only at the end."""
        if not self.is_on():
            yield {}
            return
        distinct = set(families)
        family = distinct.pop() if len(distinct) == 1 else "*"
        attributes: dict[str, Any] = {"family": family}
        # An exception's text can quote a row, so only its type is recorded.
        with self.tracer.start_as_current_span(
            f"cache {verb} {family}", record_exception=False, set_status_on_exception=False
        ) as span:
            try:
                yield attributes
            except BaseException as error:
                attributes["outcome"] = "error"
                span.set_attribute("error.type", type(error).__qualname__)
                span.set_status(sys.modules["opentelemetry.trace"].StatusCode.ERROR)
                raise
            finally:
                span.set_attributes({f"cachectl.{name}": v for name, v in attributes.items()})
