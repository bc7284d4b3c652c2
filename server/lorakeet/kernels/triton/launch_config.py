"""Launch configs by name, and the tuning tables that store them.

Three tables apply, each overriding the one before: DEFAULTS, which work on any GPU; `tables/smNN.json`, for
an architecture; and the table that `lorakeet tune` saves for one model of GPU.

    prefill/HEAD, decode/HEAD   paged attention, for heads of up to 96, 128, 256 or 512; 576 is MLA's. For
                                prefill/512, block_k is how many of a value's elements one program takes
    prefill_hopper/HEAD         Hopper's prefill attention. Without an entry, the general kernel runs
    delta/KERNEL                Gated DeltaNet's decode, conv, solve and scan. The scan's block_m is the rows
                                of a chunk, and its block_n the state's columns in one program
    shrink/ROWS, expand/ROWS    LoRA, for tiles of 16 or 64 rows; 128 is the high-rank prefill
    expand_activation/RANK      LoRA's expand fused with the MLP's activation, for ranks of up to 16 or 64
    grouped/ROWS                grouped matmul, by the rows that one expert gets; 1 is the unsorted GEMV
    grouped_lora/ROWS           LoRA on a grouped matmul
    matmul/ROWS/MATRIX/LOAD     a base matmul in a CUDA graph. Without an entry, cuBLAS multiplies, with LoRA
                                on a second stream. MATRIX is wide, deep or plain; LOAD is
                                `GraphKey.lora_load`
    fused_lora/LOAD             the LoRA programs inside such a matmul

For quantized weights, KIND is fp8 or 4bit with a 16-bit input, or w8a8 for FP8 with its input rounded to FP8:

    matmul_KIND/ROWS/MATRIX/LOAD  as matmul/. An entry for w8a8, or for w8a8_blocks if the weight has scales
                                  for blocks, overrules that for fp8. A block_m of 8 applies up to 8 rows
    fused_lora_KIND/LOAD          as fused_lora/. That for fp8 serves w8a8 too
    unfused_KIND/ROWS             a base matmul outside a graph, or with no such entry (`base_matmul`)
    grouped_KIND/ROWS             as grouped/
    decode_fp8/HEAD               decode attention over an FP8 cache. Without an entry, decode/HEAD applies
"""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta, Struct, structs

from lorakeet.common.errors import LorakeetError

BlockSize = Literal[8, 16, 32, 64, 128, 256, 512, 1024]

_FIELDS_IN_FILES = {
    "block_m": "rows",
    "block_n": "columns",
    "block_k": "depth",
    "num_warps": "warps",
    "num_stages": "stages",
    "programs_per_sm": "programs",
    "maxnreg": "registers",
}
_OLDER_NAMES = {"product": "matmul", "rider": "fused_lora", "extend": "prefill"}
"""Tables that release 0.1.0 saved have these, and its `lorakeet tune --only` took them."""


class LaunchConfig(
    Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, rename=_FIELDS_IN_FILES
):
    block_m: BlockSize = 16
    """Rows of the batch in one tile."""
    block_n: BlockSize = 16
    """Output features, or keys, in one tile."""
    block_k: BlockSize = 16
    num_warps: Literal[1, 2, 4, 8, 16] = 4
    num_stages: Annotated[int, Meta(ge=1, le=16)] = 2
    programs_per_sm: Annotated[float, Meta(gt=0, le=64)] = 1
    """The grid of a persistent kernel, or the grid that a split kernel aims for."""
    maxnreg: Annotated[int, Meta(ge=32, le=255)] | None = None

    def for_dtype(self, element_size: int, *fields: str) -> Self:
        """Configs are written for 16-bit types. For float32 these fields are halved, to fit shared memory."""
        if element_size == 2:
            return self
        return structs.replace(self, **{name: max(getattr(self, name) // 2, 16) for name in fields})


Table = dict[str, LaunchConfig | None]

DEFAULTS: Table = {
    "prefill/96": LaunchConfig(block_m=64, block_n=64),
    "prefill/128": LaunchConfig(block_m=64, block_n=64),
    "prefill/256": LaunchConfig(block_m=32, block_n=32),
    "prefill/512": LaunchConfig(block_m=32, block_n=16, block_k=256),
    "prefill/576": LaunchConfig(block_m=16, block_n=16),
    "decode/96": LaunchConfig(block_n=32, num_warps=2, num_stages=5, programs_per_sm=4),
    "decode/128": LaunchConfig(block_n=32, num_warps=2, num_stages=5, programs_per_sm=2),
    "decode/256": LaunchConfig(block_n=32, num_stages=3, programs_per_sm=2),
    "decode/512": LaunchConfig(block_n=32, num_stages=3, programs_per_sm=2),
    "decode/576": LaunchConfig(block_n=16, programs_per_sm=2),
    "delta/decode": LaunchConfig(num_warps=8, maxnreg=128),
    "delta/conv": LaunchConfig(num_warps=8),
    "delta/solve": LaunchConfig(num_warps=2),
    "delta/scan": LaunchConfig(block_m=32, block_n=64, num_stages=3),
    "shrink/16": LaunchConfig(block_k=256, num_stages=4),
    "shrink/64": LaunchConfig(block_k=128, num_stages=4, programs_per_sm=2),
    "shrink/128": LaunchConfig(block_k=64, num_warps=8, num_stages=3),
    "expand/16": LaunchConfig(block_n=256, num_stages=3, programs_per_sm=4, maxnreg=128),
    "expand/64": LaunchConfig(block_n=128, num_stages=3, programs_per_sm=8),
    "expand/128": LaunchConfig(block_n=32, block_k=128, num_warps=8, num_stages=3, programs_per_sm=4),
    "expand_activation/16": LaunchConfig(block_n=64, num_stages=3, programs_per_sm=8),
    "expand_activation/64": LaunchConfig(block_n=64, programs_per_sm=8),
    "grouped/1": LaunchConfig(block_n=64, block_k=128, num_stages=4),
    "grouped/16": LaunchConfig(block_n=64, block_k=128, num_stages=4),
    "grouped/32": LaunchConfig(block_m=32, block_n=64, block_k=128, num_stages=4),
    "grouped/64": LaunchConfig(block_m=64, block_n=64, block_k=64, num_stages=4),
    "grouped/128": LaunchConfig(block_m=64, block_n=128, block_k=64, num_stages=3),
    "grouped_lora/16": LaunchConfig(block_n=128, block_k=256, num_stages=3),
    "grouped_lora/64": LaunchConfig(block_m=64, block_n=64, block_k=64, num_stages=3),
    "unfused_fp8/16": LaunchConfig(block_n=64, block_k=256, num_stages=3, programs_per_sm=2),
    "unfused_fp8/32": LaunchConfig(block_m=32, block_n=64, block_k=128, num_stages=4, programs_per_sm=2),
    "unfused_fp8/64": LaunchConfig(block_m=64, block_n=64, block_k=128, num_stages=3, programs_per_sm=2),
    "unfused_fp8/128": LaunchConfig(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=3),
    "unfused_4bit/16": LaunchConfig(block_n=64, block_k=256, num_stages=4, programs_per_sm=3),
    "unfused_4bit/32": LaunchConfig(block_m=32, block_n=64, block_k=128, num_stages=4, programs_per_sm=3),
    "unfused_4bit/64": LaunchConfig(block_m=64, block_n=128, block_k=128, num_stages=3, programs_per_sm=2),
    "unfused_4bit/128": LaunchConfig(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=3),
    "unfused_w8a8/128": LaunchConfig(block_m=128, block_n=128, block_k=128, num_warps=8, num_stages=3),
    "grouped_fp8/1": LaunchConfig(block_n=64, block_k=128, num_stages=5),
    "grouped_fp8/16": LaunchConfig(block_n=64, block_k=128, num_stages=5),
    "grouped_fp8/32": LaunchConfig(block_m=32, block_n=64, block_k=128, num_stages=4),
    "grouped_fp8/64": LaunchConfig(block_m=64, block_n=64, block_k=128, num_stages=3),
    "grouped_fp8/128": LaunchConfig(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=3),
    "grouped_4bit/1": LaunchConfig(block_n=64, block_k=256, num_stages=4),
    "grouped_4bit/16": LaunchConfig(block_n=64, block_k=128, num_stages=5),
    "grouped_4bit/32": LaunchConfig(block_m=32, block_n=64, block_k=128, num_stages=4),
    "grouped_4bit/64": LaunchConfig(block_m=64, block_n=128, block_k=64, num_stages=4),
    "grouped_4bit/128": LaunchConfig(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=3),
    "grouped_w8a8/64": LaunchConfig(block_m=64, block_n=64, block_k=128, num_stages=4),
    "grouped_w8a8/128": LaunchConfig(block_m=128, block_n=128, block_k=128, num_warps=8, num_stages=3),
    "fused_lora/few": LaunchConfig(block_n=256, block_k=256, num_stages=3, programs_per_sm=0.25),
    "fused_lora/many": LaunchConfig(block_n=256, block_k=256, num_stages=4),
    "fused_lora_fp8/few": LaunchConfig(block_n=256, block_k=256, num_stages=3, programs_per_sm=0.5),
    "fused_lora_fp8/many": LaunchConfig(block_n=256, block_k=256, num_stages=4),
    "fused_lora_4bit/few": LaunchConfig(block_n=256, block_k=256, num_stages=3, programs_per_sm=0.5),
    "fused_lora_4bit/many": LaunchConfig(block_n=256, block_k=256, num_stages=4),
}


def current_name(name: str) -> str:
    """A config's name, or a prefix of one, as this release spells it."""
    kernel, slash, rest = name.partition("/")
    return _OLDER_NAMES.get(kernel, kernel) + slash + rest


def tuned_file(gpu_name: str, folder: Path | None = None) -> Path:
    """Where `lorakeet tune` saves a GPU's table, and the server looks for it."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    chosen = folder or os.environ.get("LORAKEET_SHAPES_DIR") or Path(cache, "lorakeet", "shapes")
    return Path(chosen, re.sub(r"\W+", "-", gpu_name).lower() + ".json")


def read_table(path: Path) -> Table:
    if not path.exists():
        return {}
    try:
        saved = msgspec.json.decode(path.read_text("utf-8-sig"), type=Table)
    except (OSError, ValueError) as error:
        raise LorakeetError(f"{path} cannot be read: {error}. Delete it, or run `lorakeet tune`") from error
    table = {current_name(name): config for name, config in saved.items()}
    # null switches an optional kernel off. A kernel that is always needed keeps its default.
    return {name: config for name, config in table.items() if config or name not in DEFAULTS}


def write_table(path: Path, table: Table) -> None:
    lines = [f'  "{name}": {msgspec.json.encode(config).decode()}' for name, config in sorted(table.items())]
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_suffix(".partial")).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    partial.replace(path)


def table_for(architecture: int) -> Table:
    return DEFAULTS | read_table(Path(__file__).with_name("tables") / f"sm{architecture}.json")
