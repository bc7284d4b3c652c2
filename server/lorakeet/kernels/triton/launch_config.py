"""Launch shapes, by name. Each of three tables overrules the one before it.

The defaults are sound on any card; `tables/smNN.json` holds what suits an architecture; and
`lorakeet tune` saves what it has measured on the very card.

    extend/HEAD, decode/HEAD    attention, for heads of up to 96, 128 or 256, or larger
    shrink/ROWS, expand/ROWS    LoRA, for tiles of 16 or 64 rows
    grouped/ROWS                experts, by the rows that one gets
    grouped_lora/ROWS           their LoRA
    product/ROWS/MATRIX/LOAD    a base product in a graph. With none, cuBLAS multiplies, and LoRA runs on a
                                side stream. MATRIX is wide, deep or plain; LOAD is that of the `GraphKey`
    rider/LOAD                  the LoRA that such a product carries
"""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct, structs

from lorakeet.common.errors import LorakeetError

Size = Literal[16, 32, 64, 128, 256, 512, 1024]


class LaunchConfig(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    rows: Literal[8] | Size = 16
    columns: Size = 16
    depth: Size = 16
    warps: Literal[1, 2, 4, 8, 16] = 4
    stages: Annotated[int, Meta(ge=1, le=16)] = 2
    programs: Annotated[float, Meta(gt=0, le=64)] = 1
    """How many to aim for on each multiprocessor."""
    registers: Annotated[int, Meta(ge=32, le=255)] | None = None

    def shrunk(self, factor: int, *fields: str) -> Self:
        """Shapes are given for numbers of two bytes. Larger ones go fewer at a time."""
        if factor == 1:
            return self
        return structs.replace(self, **{name: max(getattr(self, name) // factor, 16) for name in fields})


Table = dict[str, LaunchConfig | None]

DEFAULTS: Table = {
    "extend/96": LaunchConfig(rows=64, columns=64),
    "extend/128": LaunchConfig(rows=64, columns=64),
    "extend/256": LaunchConfig(rows=32, columns=32),
    "extend/576": LaunchConfig(rows=16, columns=16),
    "decode/96": LaunchConfig(columns=32, warps=2, stages=5, programs=4),
    "decode/128": LaunchConfig(columns=32, warps=2, stages=5, programs=2),
    "decode/256": LaunchConfig(columns=32, stages=3, programs=2),
    "decode/576": LaunchConfig(columns=16, programs=2),
    "shrink/16": LaunchConfig(depth=256, stages=4),
    "shrink/64": LaunchConfig(depth=128, stages=4, programs=2),
    "expand/16": LaunchConfig(columns=256, stages=3, programs=4, registers=128),
    "expand/64": LaunchConfig(columns=128, stages=3, programs=8),
    "grouped/16": LaunchConfig(columns=64, depth=128, stages=4),
    "grouped/32": LaunchConfig(rows=32, columns=64, depth=128, stages=4),
    "grouped/64": LaunchConfig(rows=64, columns=64, depth=64, stages=4),
    "grouped/128": LaunchConfig(rows=64, columns=128, depth=64, stages=3),
    "grouped_lora/16": LaunchConfig(columns=128, depth=256, stages=3),
    "grouped_lora/64": LaunchConfig(rows=64, columns=64, depth=64, stages=3),
    "rider/few": LaunchConfig(columns=256, depth=256, stages=3, programs=0.25),
    "rider/many": LaunchConfig(columns=256, depth=256, stages=4),
}


def tuned_file(gpu: str, chosen: Path | None = None) -> Path:
    """Where `lorakeet tune` saves a card's table, and the server looks for it."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = chosen or os.environ.get("LORAKEET_SHAPES_DIR") or Path(cache, "lorakeet", "shapes")
    return Path(folder, re.sub(r"\W+", "-", gpu).lower() + ".json")


def read_table(path: Path) -> Table:
    if not path.exists():
        return {}
    try:
        table = msgspec.json.decode(path.read_text("utf-8-sig"), type=Table)
    except (OSError, ValueError) as error:
        raise LorakeetError(f"{path} cannot be read: {error}. Delete it, or run `lorakeet tune`") from error
    return {name: shape for name, shape in table.items() if shape or name not in DEFAULTS}


def write_table(path: Path, table: Table) -> None:
    lines = [f'  "{name}": {msgspec.json.encode(shape).decode()}' for name, shape in sorted(table.items())]
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_suffix(".partial")).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    partial.replace(path)


def table_for(architecture: int) -> Table:
    return DEFAULTS | read_table(Path(__file__).with_name("tables") / f"sm{architecture}.json")
