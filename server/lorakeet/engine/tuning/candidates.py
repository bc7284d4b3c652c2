"""The launch configs that are tried for each name."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from lorakeet.kernels.triton.launch_config import LaunchConfig


def _grid(
    fields: str, rows: Sequence[tuple[int | None, ...]], **axes: Sequence[float | None]
) -> list[LaunchConfig | None]:
    """Every row of values for `fields`, with every combination of the further `axes`."""
    names = [*fields.split(), *axes]
    combinations: list[tuple[Any, ...]] = [
        (*row, *rest) for row in rows for rest in itertools.product(*axes.values())
    ]
    return [LaunchConfig(**dict(zip(names, values, strict=True))) for values in combinations]


_PREFILL = "block_m block_n num_warps num_stages"
_DECODE = "block_n num_warps num_stages"
_GROUPED = "block_m block_n block_k num_warps num_stages"
_MATMULS = [(64, 128, 3), (64, 128, 4), (64, 128, 5), (64, 64, 6), (128, 128, 3), (128, 64, 4)]
# Without a cap, the LoRA programs take so many registers that fewer of the matmul's programs fit on an SM.
_FUSED_MATMULS = [
    (64, 128, 3, 128),
    (64, 128, 4, 160),
    (64, 128, 5, 160),
    (128, 128, 3, 232),
    (128, 64, 4, 160),
]
# A tile has a half or a quarter of the bytes, so it takes deeper tiles or more stages to fill the memory bus.
_QUANTIZED_MATMULS = [
    (64, 128, 4),
    (64, 128, 6),
    (64, 256, 3),
    (64, 256, 4),
    (128, 128, 4),
    (128, 128, 6),
    (128, 256, 3),
]
_FUSED_QUANTIZED_MATMULS = [
    *((*tile, 128 if tile[0] == 64 else 168) for tile in _QUANTIZED_MATMULS),
    (64, 256, 4, 168),
]
_HOPPER_PREFILL = [None, *_grid("block_n num_stages", [(128, 2), (128, 3), (64, 3)])]
_EXPAND_ACTIVATION = _grid(
    _DECODE, [(64, 4, 3), (64, 4, 2), (32, 4, 4), (128, 4, 2)], programs_per_sm=[4, 8], maxnreg=[None, 168]
)

_CANDIDATES = {
    "prefill/128": _grid(_PREFILL, [(64, 64, 4, 2), (64, 64, 4, 3), (128, 64, 8, 3), (64, 32, 4, 3)]),
    "prefill/256": _grid(_PREFILL, [(32, 32, 4, 2), (64, 32, 4, 2), (64, 64, 4, 2), (128, 32, 8, 2)]),
    "prefill/512": _grid(
        _GROUPED,
        [
            (32, 16, 256, 4, 2),
            (32, 32, 512, 4, 2),
            (64, 32, 256, 4, 2),
            (64, 32, 256, 4, 3),
            (128, 32, 256, 8, 2),
            (128, 32, 256, 8, 3),
        ],
    ),
    "prefill/576": _grid(
        _PREFILL, [(16, 16, 4, 2), (32, 32, 4, 2), (32, 32, 8, 2), (32, 64, 8, 2), (32, 32, 8, 3)]
    ),
    "prefill_hopper/64": _HOPPER_PREFILL,
    "prefill_hopper/128": _HOPPER_PREFILL,
    "prefill_hopper/256": [
        None,
        *_grid("block_n num_stages", [(64, 2), (32, 3)]),
    ],
    "decode/128": _grid(_DECODE, [(32, 2, 3), (32, 2, 5), (64, 4, 3), (64, 4, 5)], programs_per_sm=[2, 3, 4]),
    "decode/256": _grid(_DECODE, [(16, 2, 5), (32, 4, 3), (32, 4, 5), (64, 4, 3)], programs_per_sm=[1, 2]),
    "decode/512": _grid(_DECODE, [(16, 4, 5), (32, 4, 3), (32, 8, 3), (32, 8, 5)], programs_per_sm=[1, 2]),
    "decode/576": _grid(
        _DECODE, [(32, 4, 3), (32, 4, 5), (32, 8, 5), (64, 4, 3), (64, 8, 5)], programs_per_sm=[1, 2]
    ),
    "delta/decode": _grid("num_warps maxnreg", [(8, 128), (8, None), (4, None)]),
    "delta/conv": _grid("num_warps", [(4,), (8,), (16,)]),
    "delta/solve": _grid("num_warps", [(1,), (2,), (4,)]),
    "delta/scan": _grid(
        _PREFILL,
        [(32, 64, 4, 3), (32, 64, 4, 4), (32, 32, 2, 3), (32, 32, 4, 3), (32, 128, 8, 3), (64, 64, 4, 3)],
    ),
    "shrink/16": _grid("block_k num_stages", [(256, 3), (256, 4), (512, 3)], programs_per_sm=[1, 2]),
    "shrink/64": _grid("block_k num_stages", [(64, 4), (128, 3), (128, 4)], programs_per_sm=[1, 2, 4]),
    "shrink/128": _grid("block_k num_warps num_stages", [(64, 8, 3), (64, 8, 4), (64, 4, 3), (128, 8, 3)]),
    "expand/16": _grid("block_n num_stages", [(128, 4), (256, 3)], programs_per_sm=[2, 4], maxnreg=[128]),
    "expand/64": _grid("block_n num_stages", [(64, 3), (128, 3)], programs_per_sm=[4, 8, 16]),
    "expand/128": _grid(
        "block_n block_k num_warps num_stages",
        [(32, 128, 8, 3), (64, 128, 8, 3), (32, 256, 8, 3), (64, 256, 8, 3)],
        programs_per_sm=[2, 4, 8],
    ),
    "expand_activation/16": _EXPAND_ACTIVATION,
    "expand_activation/64": _EXPAND_ACTIVATION,
    "grouped/1": _grid(
        "block_n block_k num_warps num_stages",
        [
            (64, 128, 4, 3),
            (64, 128, 4, 4),
            (64, 128, 4, 5),
            (64, 256, 4, 3),
            (32, 128, 2, 4),
            (32, 256, 2, 3),
        ],
    ),
    "grouped/16": _grid(_GROUPED, [(16, 64, 128, 4, 3), (16, 64, 128, 4, 4), (16, 128, 128, 4, 3)]),
    "grouped/32": _grid(
        _GROUPED, [(32, 64, 128, 4, 4), (32, 128, 128, 4, 3), (64, 128, 64, 4, 4), (64, 64, 128, 4, 3)]
    ),
    "grouped/64": _grid(_GROUPED, [(64, 64, 64, 4, 4), (64, 128, 64, 4, 4), (64, 128, 128, 4, 3)]),
    "grouped/128": _grid(
        _GROUPED,
        [
            (64, 128, 64, 4, 3),
            (128, 128, 64, 4, 3),
            (128, 128, 64, 8, 3),
            (128, 256, 64, 8, 3),
            (128, 256, 64, 8, 4),
        ],
    ),
    "grouped_lora/16": _grid(_GROUPED, [(16, 128, 256, 4, 3), (16, 256, 256, 4, 3), (16, 128, 128, 2, 4)]),
    "grouped_lora/64": _grid(_GROUPED, [(64, 64, 64, 4, 3), (64, 128, 128, 4, 3), (32, 128, 128, 4, 3)]),
    "fused_lora/few": _grid(
        "block_n block_k num_stages",
        [(256, 256, 3), (128, 256, 3)],
        programs_per_sm=[0.0625, 0.125, 0.25, 0.5, 1],
    ),
    "fused_lora/many": _grid(
        "block_n block_k num_stages",
        [(256, 256, 4), (256, 256, 3), (256, 512, 3), (512, 256, 4), (256, 256, 6)],
    ),
}


def _unfused(rows: int) -> list[LaunchConfig | None]:
    if rows == 128:
        tiles = [(128, 128, 64, 8, 3), (128, 128, 128, 8, 3), (128, 64, 128, 4, 3), (64, 128, 128, 4, 3)]
        return _grid(
            _GROUPED, [*tiles, (128, 128, 128, 4, 4), (256, 128, 64, 8, 4)], programs_per_sm=[1, 2, 3]
        )
    return _grid("block_n block_k num_stages", _QUANTIZED_MATMULS, block_m=[rows], programs_per_sm=[2, 3, 4])


def _quantized_experts(rows: int) -> list[LaunchConfig | None]:
    if rows >= 64:
        tiles = [(64, 128, 64, 4, 4), (64, 128, 128, 4, 3), (128, 128, 64, 8, 3), (128, 128, 128, 8, 3)]
        return _grid(_GROUPED, [*tiles, (128, 128, 64, 4, 4), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4)])
    small = [*_QUANTIZED_MATMULS, (64, 128, 3), (64, 256, 2)]
    block_m, programs = [8, 16] if rows <= 16 else [rows], [1, 3, 6, 12] if rows == 1 else [1]
    return _grid("block_n block_k num_stages", small, block_m=block_m, programs_per_sm=programs)


def candidates(name: str) -> list[LaunchConfig | None]:
    """None, where it is among them, turns an optional kernel off."""
    plain, is_quantized = re.subn("_(fp8|4bit|w8a8|w8a8_blocks)/", "/", name)
    if plain.startswith("unfused/"):
        return _unfused(int(plain.removeprefix("unfused/")))
    if is_quantized and plain.startswith("grouped/"):
        return _quantized_experts(int(plain.removeprefix("grouped/")))
    if not plain.startswith("matmul/"):
        return _CANDIDATES[plain.replace("/96", "/128")]
    programs = [1] if "/wide/" in name else [1, 2, 3]
    if is_quantized:  # Unpacking keeps the SMs busy, so they gain from more and smaller programs.
        programs = [1, 4, 8] if "/wide/" in name else [1, 2, 3, 4, 6]
    axes = {"programs_per_sm": programs, "block_m": [16, 8] if is_quantized and "/16/" in name else [16]}
    if name.endswith("/base"):
        tiles = _QUANTIZED_MATMULS if is_quantized else _MATMULS
        return [None, *_grid("block_n block_k num_stages", tiles, **axes)]
    capped = _FUSED_QUANTIZED_MATMULS if is_quantized else _FUSED_MATMULS
    return [None, *_grid("block_n block_k num_stages maxnreg", capped, **axes)]
