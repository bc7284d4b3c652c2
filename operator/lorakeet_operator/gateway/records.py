"""What the gateway knows of one request, and its line in the access log and its spans."""

import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from aiohttp import web

from lorakeet.common import logs, tracing
from lorakeet.common.routing import VIA_GATEWAY
from lorakeet.common.tenants import presented_digests
from lorakeet_operator.gateway.messages import end_to_end_headers, is_inference_path

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

_PROBES = ("/health", "/ready")


class Record:
    def __init__(self, request: web.BaseRequest, key_owners: Mapping[str, str] | None) -> None:
        self.request = request
        self.arrived_at = time.monotonic()
        self.request_id = tracing.request_id(request.headers.get("X-Request-Id", ""))
        self.digests = presented_digests(
            *(
                request.headers.get(name, "").encode(errors="surrogateescape")
                for name in ("Authorization", "X-Api-Key")
            )
        )
        self.identify(key_owners)
        self.is_held = False
        self.held_seconds = 0.0
        self.attempts = 0
        self.pod = ""
        self.status = 499
        self.trace_headers: dict[str, str] = {}

    def identify(self, key_owners: Mapping[str, str] | None) -> None:
        self.tenant, self.is_stranger = "", False
        if key_owners is not None and self.request.path not in _PROBES:
            owner = next((key_owners[digest] for digest in self.digests if digest in key_owners), None)
            self.tenant, self.is_stranger = owner or "", owner is None

    @property
    def is_restricted(self) -> bool:
        """Only a pod that tells tenants apart may get it. Any other might answer it with everything."""
        return bool(self.tenant) or self.is_stranger

    def upstream_headers(self) -> list[tuple[str, str]]:
        own = {"x-request-id": self.request_id} | self.trace_headers
        given = [each for each in end_to_end_headers(self.request.headers) if each[0].lower() not in own]
        return [*given, *own.items(), ("Via", VIA_GATEWAY)]


class Recorder:
    def __init__(self, access_log: bool = False, tracer: "Tracer | None" = None) -> None:
        self._logger = logs.access_logger() if access_log else None
        self._tracer = tracer

    def span(self, record: Record, name: str) -> AbstractContextManager[None]:
        """`name` is "request", or one of its parts: "hold" and "forward"."""
        if self._tracer and is_inference_path(record.request.path):
            return _span(self._tracer, record, name)
        return nullcontext()

    def log(self, record: Record) -> None:
        request = record.request
        if self._logger and request.path not in (*_PROBES, "/metrics"):
            fields = logs.Fields(
                request_id=record.request_id,
                method=request.method,
                path=request.path[:256],
                status=record.status,
                tenant=record.tenant,
                pod=record.pod,
                attempts=record.attempts,
                seconds=round(time.monotonic() - record.arrived_at, 4),
                held_seconds=round(record.held_seconds, 4),
            )
            self._logger.info(fields)


@contextmanager
def _span(tracer: "Tracer", record: Record, name: str) -> Iterator[None]:
    from opentelemetry.trace import SpanKind, StatusCode
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator, request = TraceContextTextMapPropagator(), record.request
    if name != "request":
        kind = SpanKind.CLIENT if name == "forward" else SpanKind.INTERNAL
        with tracer.start_as_current_span(name, kind=kind, record_exception=False) as span:
            if name == "forward":
                span.set_attribute("lorakeet.pod", record.pod)
                propagator.inject(record.trace_headers)
            yield
        return
    parent = propagator.extract(request.headers)
    with tracer.start_as_current_span(request.method, parent, SpanKind.SERVER) as span:
        try:
            yield
        finally:
            attributes: dict[str, str | int] = {
                "http.request.method": request.method,
                "http.response.status_code": record.status,
                "url.path": request.rel_url.raw_path[:256].encode(errors="replace").decode(),
                "lorakeet.request_id": record.request_id,
                "lorakeet.tenant": record.tenant,
            }
            span.set_attributes({key: value for key, value in attributes.items() if value != ""})
            if record.status >= 500:
                span.set_status(StatusCode.ERROR)
