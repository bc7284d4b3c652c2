"""The subcommands of `lorakeet`.

Each module has `add_parser(commands)`, which sets `run(args)` as its parser's default. All are imported for
`--help`, so each imports what is slow inside `run`.
"""

import argparse
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
