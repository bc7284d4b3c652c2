"""Tries each name's candidates in turn, on whole steps, and keeps the fastest."""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from lorakeet.engine.tuning.bench import Bench, Workload, replay_ms
from lorakeet.engine.tuning.candidates import candidates
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import LaunchConfig, Table

logger = logging.getLogger(__name__)

_NOISE = 0.002
"""A candidate must win by this share of the step."""

_WORKLOADS = [
    (Workload(32), "decode|product|grouped/"),
    (Workload(14, prefill=True), "extend|grouped/"),
    (Workload(14, 14, prefill=True), "shrink|expand|grouped_lora"),
    *((Workload(rows), "product|grouped/") for rows in (8, 64, 128, 256)),
    (Workload(128, 128), "shrink|expand|grouped_lora"),
    *(
        (Workload(rows, adapted), "product|rider")
        for rows, adapted in [(32, 32), (32, 1), (8, 8), (1, 1), (64, 64)]
    ),
]
"""Each, with the names that it decides, unless an earlier one has."""


class _Watched(dict[str, LaunchConfig | None]):
    """Notes the names that are looked up."""

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self.asked: dict[str, None] = {}

    def __getitem__(self, name: str) -> LaunchConfig | None:
        self.asked[name] = None
        return super().get(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name]


@dataclass(frozen=True)
class Finding:
    name: str
    shape: LaunchConfig | None
    before_ms: float
    after_ms: float


class Search:
    def __init__(self, bench: Bench, gpu: Gpu, only: tuple[str, ...]) -> None:
        self._bench, self._gpu = bench, gpu
        self.trials: dict[str, Workload] = {}
        for workload, decided in _WORKLOADS:
            for name in self._names(workload):
                if re.match(decided, name) and name.startswith(only or ""):
                    self.trials.setdefault(name, workload)

    def _names(self, workload: Workload) -> list[str]:
        watched = _Watched(self._gpu.shapes)
        with (gpu := replace(self._gpu, shapes=watched)).compiling(torch.get_num_threads()):
            self._bench.step(gpu, workload)()
        # A rider is asked for only by a product that has a shape, which it may be about to get.
        fused_loras = {
            f"rider/{name.split('/')[3]}": None
            for name in watched.asked
            if re.match("product.*(few|many)", name)
        }
        return [*(name for name in watched.asked if name not in fused_loras), *fused_loras]

    def compile(self, name: str) -> None:
        """Side by side, which timing them one by one would not do."""
        with (gpu := replace(self._gpu)).compiling(torch.get_num_threads()):
            for shape in candidates(name):
                gpu.shapes = self._gpu.shapes | {name: shape}
                self._bench.step(gpu, self.trials[name])()

    def run(self) -> Iterator[Finding]:
        """Each finding goes into the card's table at once."""
        for name in self.trials:
            self.compile(name)
            best = self._gpu.shapes.get(name)
            before = least = min(self._time(name, best) for _ in range(2))
            for shape in candidates(name):
                if (
                    self._time(name, shape) < least * (1 - _NOISE)
                    and (again := self._time(name, shape)) < least
                ):
                    best, least = shape, again
            self._gpu.shapes[name] = best
            yield Finding(name, best, before, least)

    def _time(self, name: str, shape: LaunchConfig | None) -> float:
        gpu = replace(self._gpu, shapes=self._gpu.shapes | {name: shape})
        try:
            ms = replay_ms(self._bench.step(gpu, self.trials[name]))
        except OutOfResources:
            return math.inf
        logger.debug("%s: %.4f ms with %s", name, ms, shape)
        return ms
