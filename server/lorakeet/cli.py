"""The `lorakeet` command."""

import argparse
import logging
import sys
from importlib.metadata import version

from lorakeet.commands import adapter, bench, profile, run_batch, serve, tune
from lorakeet.commands.flags import Parser
from lorakeet.common import logs
from lorakeet.common.errors import LorakeetError

COMMANDS = [serve, run_batch, adapter, bench, profile, tune]


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lorakeet", description="Serve many LoRA adapters of one model.")
    parser.add_argument("--version", action="version", version=f"lorakeet {version('lorakeet')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, parser_class=Parser)
    for command in COMMANDS:
        command.add_parser(commands)
    return parser


def main() -> None:
    args = build_parser().parse_args()
    logs.configure(getattr(args, "log_format", "text"), getattr(args, "log_level", "info"))
    try:
        sys.exit(args.run(args))
    except LorakeetError as error:
        logging.getLogger("lorakeet").error("%s", error)
        sys.exit(1)
    except Exception:
        logging.getLogger("lorakeet").exception("Lorakeet has failed")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
