"""Launch shapes."""

from typing import Self

from msgspec import Struct, structs


class Shape(Struct, frozen=True, omit_defaults=True):
    rows: int = 16
    columns: int = 16
    depth: int = 16
    warps: int = 4
    stages: int = 2
    programs: int = 1
    splits: int = 1
    ahead: int = 0
    registers: int | None = None

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}

    def shrunk(self, factor: int, *fields: str) -> Self:
        if factor == 1:
            return self
        return structs.replace(self, **{name: max(getattr(self, name) // factor, 16) for name in fields})


DEFAULTS = {
    "extend": Shape(rows=64, columns=64, stages=2),
    "decode": Shape(columns=32, warps=2, stages=5, programs=2),
    "shrink/16": Shape(depth=512, stages=3),
    "shrink/64": Shape(depth=64, stages=4, programs=2),
    "expand/16": Shape(columns=128, stages=4, programs=3),
    "expand/64": Shape(columns=64, stages=3, programs=8),
    "rider": Shape(depth=256, columns=256, stages=4, splits=32, ahead=65536),
}
