"""What is kept of one request, and its two outlets: the access log, and OpenTelemetry spans.

Both are written after the request has ended, from a few timestamps, so they cost a token nothing. Neither
holds any of a request's text.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lorakeet.common import logs

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer


@dataclass(slots=True)
class Record:
    """Times are on the monotonic clock, and 0 for what never happened."""

    request_id: str = ""
    method: str = ""
    path: str = ""
    route: str = ""
    """The path's pattern, if one matched."""
    trace_headers: dict[str, str] = field(default_factory=dict)
    status: int = 499
    result: str = ""
    tenant: str = ""
    adapter: str = ""
    revision: str = ""
    track: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    arrived_at: float = field(default_factory=time.monotonic)
    begun_at: float = 0.0
    """Its body had been read and parsed."""
    admitted_at: float = 0.0
    loaded_at: float = 0.0
    submitted_at: float = 0.0
    scheduled_at: float = 0.0
    prefilled_at: float = 0.0
    """This and `scheduled_at` are of its first sequence to be prefilled."""
    finished_at: float = 0.0
    """The engine had finished with it."""
    ended_at: float = 0.0

    def stages(self) -> Iterator[tuple[str, float, float]]:
        """The name, start and end of each stage that it reached. Together they are its whole time."""
        starts = [
            ("read", self.arrived_at),
            ("admit", self.begun_at),
            ("adapter_load", self.admitted_at if self.adapter else 0),
            ("tokenize", self.loaded_at),
            ("queue", self.submitted_at),
            ("prefill", self.scheduled_at),
            ("decode", self.prefilled_at),
            ("send", self.finished_at if self.prefilled_at else 0),
        ]
        reached = [(name, at) for name, at in starts if at]
        if len(reached) > 1:
            ends = [*(at for _, at in reached[1:]), self.ended_at]
            for (name, start), end in zip(reached, ends, strict=True):
                yield name, start, end


Outlet = Callable[[Record], None]


def access_log() -> Outlet:
    logger = logs.access_logger()

    def write(record: Record) -> None:
        fields = logs.Fields(
            request_id=record.request_id,
            method=record.method,
            path=record.path[:256],
            status=record.status,
            result=record.result,
            tenant=record.tenant,
            adapter=record.adapter,
            revision=record.revision,
            track=record.track,
            prompt_tokens=record.prompt_tokens,
            cached_tokens=record.cached_tokens,
            output_tokens=record.output_tokens,
            seconds=round(record.ended_at - record.arrived_at, 4),
        )
        fields.update({f"{name}_seconds": round(end - start, 4) for name, start, end in record.stages()})
        logger.info(fields)

    return write


def spans(tracer: "Tracer") -> Outlet:
    from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator = TraceContextTextMapPropagator()

    def write(record: Record) -> None:
        offset = time.time() - time.monotonic()

        def nanoseconds(at: float) -> int:
            return int((at + offset) * 1e9)

        request = tracer.start_span(
            f"{record.method} {record.route}" if record.route else "HTTP",
            propagator.extract(record.trace_headers),
            SpanKind.SERVER,
            start_time=nanoseconds(record.arrived_at),
        )
        if not request.is_recording():
            return
        attributes: dict[str, str | int] = {
            "http.request.method": record.method,
            "http.route": record.route,
            "http.response.status_code": record.status,
            "gen_ai.usage.input_tokens": record.prompt_tokens,
            "gen_ai.usage.output_tokens": record.output_tokens,
            "lorakeet.cached_tokens": record.cached_tokens,
            "lorakeet.request_id": record.request_id,
            "lorakeet.result": record.result,
            "lorakeet.tenant": record.tenant,
            "lorakeet.adapter": record.adapter,
            "lorakeet.revision": record.revision,
            "lorakeet.track": record.track,
        }
        request.set_attributes({name: value for name, value in attributes.items() if value != ""})
        if record.status >= 500 or record.result == "error":
            request.set_status(StatusCode.ERROR)
        parent = set_span_in_context(request)
        for name, start, end in record.stages():
            tracer.start_span(name, parent, start_time=nanoseconds(start)).end(nanoseconds(end))
        request.end(nanoseconds(record.ended_at))

    return write
