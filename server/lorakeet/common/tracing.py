"""Following one request through a gateway and a server: its id, and OpenTelemetry's tracer."""

import argparse
import os
import random
import re
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_REQUEST_ID = re.compile(r"[ -~]{1,256}")
_EXPORT_SECONDS = 2.0
"""Also bounds how long a receiver that is down delays the process's exit."""


def request_id(given: str) -> str:
    """The caller's id, if it is one that a header and a log can hold, and otherwise a new one."""
    return given if _REQUEST_ID.fullmatch(given) else f"{random.getrandbits(128):032x}"


def otlp_endpoint(text: str) -> str:
    """A flag's value, as the URL that spans are posted to."""
    parts = urlsplit(text := text.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise argparse.ArgumentTypeError(
            "write the URL of an OTLP/HTTP receiver, such as http://collector:4318. gRPC is not supported"
        )
    return text if parts.path.strip("/") else parts._replace(path="/v1/traces").geturl()


def tracer_provider(endpoint: str, service_name: str) -> "TracerProvider":
    """The SDK reads its usual OTEL_* variables, for the sampler, headers and the resource."""
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or service_name})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)))
    return provider
