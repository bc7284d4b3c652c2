"""The shapes that are tried for each name."""

from collections.abc import Sequence
from itertools import product

from msgspec import convert

from lorakeet.kernels.triton.launch_config import LaunchConfig


def _each(
    fields: str, rows: Sequence[tuple[int, ...]], **more: list[float | None]
) -> list[LaunchConfig | None]:
    """Every row, with every combination of the further fields."""
    names = [*fields.split(), *more]
    return [
        convert(dict(zip(names, (*row, *rest), strict=True)), LaunchConfig)
        for row in rows
        for rest in product(*more.values())
    ]


_PRODUCTS = [(64, 128, 3), (64, 128, 4), (64, 128, 5), (64, 64, 6), (128, 128, 3), (128, 64, 4)]
_ATTENTION = "rows columns warps stages"
_GROUPED = "rows columns depth warps stages"

_CANDIDATES = {
    "extend/128": _each(_ATTENTION, [(64, 64, 4, 2), (64, 64, 4, 3), (128, 64, 8, 3), (64, 32, 4, 3)]),
    "extend/256": _each(_ATTENTION, [(32, 32, 4, 2), (64, 32, 4, 2), (64, 64, 4, 2), (128, 32, 8, 2)]),
    "extend/576": _each(
        _ATTENTION, [(16, 16, 4, 2), (32, 32, 4, 2), (32, 32, 8, 2), (32, 64, 8, 2), (32, 32, 8, 3)]
    ),
    "decode/128": _each(
        "columns warps stages", [(32, 2, 3), (32, 2, 5), (64, 4, 3), (64, 4, 5)], programs=[2, 3, 4]
    ),
    "decode/256": _each(
        "columns warps stages", [(16, 2, 5), (32, 4, 3), (32, 4, 5), (64, 4, 3)], programs=[1, 2]
    ),
    "decode/576": _each(
        "columns warps stages", [(32, 4, 3), (32, 4, 5), (32, 8, 5), (64, 4, 3), (64, 8, 5)], programs=[1, 2]
    ),
    "shrink/16": _each("depth stages", [(256, 3), (256, 4), (512, 3)], programs=[1, 2]),
    "shrink/64": _each("depth stages", [(64, 4), (128, 3), (128, 4)], programs=[1, 2, 4]),
    "expand/16": _each("columns stages", [(128, 4), (256, 3)], programs=[2, 4], registers=[128]),
    "expand/64": _each("columns stages", [(64, 3), (128, 3)], programs=[4, 8, 16]),
    "grouped/16": _each(_GROUPED, [(16, 64, 128, 4, 3), (16, 64, 128, 4, 4), (16, 128, 128, 4, 3)]),
    "grouped/32": _each(
        _GROUPED, [(32, 64, 128, 4, 4), (32, 128, 128, 4, 3), (64, 128, 64, 4, 4), (64, 64, 128, 4, 3)]
    ),
    "grouped/64": _each(_GROUPED, [(64, 64, 64, 4, 4), (64, 128, 64, 4, 4), (64, 128, 128, 4, 3)]),
    "grouped/128": _each(
        _GROUPED,
        [
            (64, 128, 64, 4, 3),
            (128, 128, 64, 4, 3),
            (128, 128, 64, 8, 3),
            (128, 256, 64, 8, 3),
            (128, 256, 64, 8, 4),
        ],
    ),
    "grouped_lora/16": _each(_GROUPED, [(16, 128, 256, 4, 3), (16, 256, 256, 4, 3), (16, 128, 128, 2, 4)]),
    "grouped_lora/64": _each(_GROUPED, [(64, 64, 64, 4, 3), (64, 128, 128, 4, 3), (32, 128, 128, 4, 3)]),
    "rider/few": _each(
        "columns depth stages", [(256, 256, 3), (128, 256, 3)], programs=[0.0625, 0.125, 0.25, 0.5, 1]
    ),
    "rider/many": _each("columns depth stages", [(256, 256, 4), (256, 256, 3), (256, 512, 3)]),
}


def candidates(name: str) -> list[LaunchConfig | None]:
    if not name.startswith("product/"):
        return _CANDIDATES[name.replace("/96", "/128")]
    programs: list[float | None] = [1] if "/wide/" in name else [1, 2, 3]
    if name.endswith("/base"):
        return [None, *_each("columns depth stages", _PRODUCTS, programs=programs)]
    # Left to itself, LoRA takes so many registers that fewer of the product's programs fit.
    fused_loras = [
        (64, 128, 3, 128),
        (64, 128, 4, 160),
        (64, 128, 5, 160),
        (128, 128, 3, 232),
        (128, 64, 4, 160),
    ]
    return [None, *_each("columns depth stages registers", fused_loras, programs=programs)]
