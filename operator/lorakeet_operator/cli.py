"""`lorakeet-operator`. Heavy imports wait until a command runs, so that `--help` answers at once."""

import argparse
import logging
import os
import resource
from importlib.metadata import version

from lorakeet.common import logs
from lorakeet.common.errors import LorakeetError
from lorakeet_operator.gateway import command as gateway


def main() -> None:
    parser = argparse.ArgumentParser(prog="lorakeet-operator", description="Lorakeet's Kubernetes operator.")
    parser.add_argument("--version", action="version", version=version("lorakeet"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="reconcile InferenceDeployments and LoRAAdapters",
        description="Reconciles InferenceDeployments and LoRAAdapters. LORAKEET_* variables configure it; "
        "the Helm chart sets them, and docs/operator.md lists them.",
    )
    run.set_defaults(command=_run)
    summary = "route one deployment's requests to the pods that hold their adapters"
    route = commands.add_parser("gateway", help=summary, description=f"{summary.capitalize()}.")
    gateway.add_arguments(route)
    route.set_defaults(command=gateway.run)
    for command in (run, route):
        command.add_argument(
            "--log-format",
            choices=["text", "json"],
            default=os.environ.get("LORAKEET_LOG_FORMAT") or "text",
            help="json writes one object a line ($LORAKEET_LOG_FORMAT)",
        )
    arguments = parser.parse_args()
    logs.configure(arguments.log_format)
    logging.getLogger("lorakeet_operator").setLevel(logging.INFO)
    # A gateway has two sockets for each request, and the usual soft limit is 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    try:
        arguments.command(arguments)
    except LorakeetError as error:
        raise SystemExit(f"lorakeet-operator: {error}") from None


def _run(_: argparse.Namespace) -> None:
    import uvloop
    from kubernetes.aio.config import ConfigException
    from pydantic import ValidationError

    from lorakeet_operator.reconcile import main as operator
    from lorakeet_operator.settings import Settings

    try:
        settings = Settings.read(os.environ)
    except ValidationError as error:
        problems = (f"{Settings.variable(str(one['loc'][0]))}: {one['msg']}" for one in error.errors())
        raise SystemExit(f"lorakeet-operator: {'; '.join(problems)}") from None
    try:
        uvloop.run(operator.run(settings))
    except ConfigException as error:
        raise SystemExit(
            f"lorakeet-operator: found no service account and no usable kubeconfig: {error}"
        ) from None
