"""The flags of `lorakeet-operator gateway`. Importing this is cheap, so that `--help` is."""

import argparse
import dataclasses
import os
from pathlib import Path
from typing import Any

from lorakeet.common.tracing import otlp_endpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, help: str, default: object = None, **options: Any) -> None:
        variable = "LORAKEET_" + flag.removeprefix("--").upper().replace("-", "_")
        default = os.environ.get(variable) or default
        shown = "" if default in (None, "") else "; default: %(default)s"
        parser.add_argument(
            flag, default=default, required=default is None, help=f"{help} (${variable}{shown})", **options
        )

    add(
        "--servers",
        "a Service that selects the server pods, by which they are found",
        type=_url,
        metavar="URL",
    )
    add("--admin-token-file", "the deployment's admin token", type=Path, metavar="FILE")
    add("--host", "the address to listen on", "127.0.0.1")
    add("--port", "for clients", 8000, type=int)
    add("--private-port", "for probes, metrics and the operator", 8080, type=int)
    add("--hold-seconds", "how long a request waits when no pod is ready", 600, type=float, metavar="N")
    add("--max-held", "how many requests may wait so", 1024, type=int, metavar="N")
    add("--drain-seconds", "how long requests may go on after SIGTERM", 300, type=float, metavar="N")
    add(
        "--access-log",
        "log one line for each request",
        "false",
        type=_boolean,
        nargs="?",
        const=True,
        metavar="BOOL",
    )
    add(
        "--otlp-traces-endpoint",
        "an OTLP/HTTP receiver for OpenTelemetry spans",
        "",
        type=lambda text: text and otlp_endpoint(text),
        metavar="URL",
    )


def run(args: argparse.Namespace) -> None:
    import uvloop

    from lorakeet_operator.gateway.app import Settings, serve

    uvloop.run(
        serve(Settings(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}))
    )


def _boolean(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise argparse.ArgumentTypeError(f"write true or false, not {text!r}")
    return word in ("true", "1", "yes", "on")


def _url(text: str) -> str:
    if not text.startswith("http://"):
        raise argparse.ArgumentTypeError("write a URL such as http://10.0.0.1:8000")
    return text.rstrip("/")
