"""`lorakeet serve` over the paced engine. It takes the same flags, and the model as --model."""

import sys

from lorakeet.cli import build_parser
from lorakeet.commands import startup
from lorakeet.common import logs
from lorakeet.engine.client import EngineClient

if __name__ == "__main__":
    args = build_parser().parse_args(["serve", *sys.argv[1:]])
    logs.configure(args.log_format, args.log_level)
    startup.serve(args, lambda: EngineClient("benchmarks.frontend.paced_engine"))
