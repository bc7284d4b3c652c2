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
from lorakeet.kernels.triton.card import Card
from lorakeet.kernels.triton.shapes import Shape, Table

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


class _Watched(dict[str, Shape | None]):
    """Notes the names that are looked up."""

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self.asked: dict[str, None] = {}

    def __getitem__(self, name: str) -> Shape | None:
        self.asked[name] = None
        return super().get(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name]


@dataclass(frozen=True)
class Finding:
    name: str
    shape: Shape | None
    before_ms: float
    after_ms: float


class Search:
    def __init__(self, bench: Bench, card: Card, only: tuple[str, ...]) -> None:
        self._bench, self._card = bench, card
        self.trials: dict[str, Workload] = {}
        for workload, decided in _WORKLOADS:
            for name in self._names(workload):
                if re.match(decided, name) and name.startswith(only or ""):
                    self.trials.setdefault(name, workload)

    def _names(self, workload: Workload) -> list[str]:
        watched = _Watched(self._card.shapes)
        with (card := replace(self._card, shapes=watched)).compiling(torch.get_num_threads()):
            self._bench.step(card, workload)()
        # A rider is asked for only by a product that has a shape, which it may be about to get.
        riders = {
            f"rider/{name.split('/')[3]}": None
            for name in watched.asked
            if re.match("product.*(few|many)", name)
        }
        return [*(name for name in watched.asked if name not in riders), *riders]

    def compile(self, name: str) -> None:
        """Side by side, which timing them one by one would not do."""
        with (card := replace(self._card)).compiling(torch.get_num_threads()):
            for shape in candidates(name):
                card.shapes = self._card.shapes | {name: shape}
                self._bench.step(card, self.trials[name])()

    def run(self) -> Iterator[Finding]:
        """Each finding goes into the card's table at once."""
        for name in self.trials:
            self.compile(name)
            best = self._card.shapes.get(name)
            before = least = min(self._time(name, best) for _ in range(2))
            for shape in candidates(name):
                if (
                    self._time(name, shape) < least * (1 - _NOISE)
                    and (again := self._time(name, shape)) < least
                ):
                    best, least = shape, again
            self._card.shapes[name] = best
            yield Finding(name, best, before, least)

    def _time(self, name: str, shape: Shape | None) -> float:
        card = replace(self._card, shapes=self._card.shapes | {name: shape})
        try:
            ms = replay_ms(self._bench.step(card, self.trials[name]))
        except OutOfResources:
            return math.inf
        logger.debug("%s: %.4f ms with %s", name, ms, shape)
        return ms
