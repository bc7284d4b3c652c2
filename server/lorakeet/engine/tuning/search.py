"""Coordinate descent: tries each name's candidates in turn, on whole steps, and keeps the fastest."""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from lorakeet.engine.tuning.candidates import candidates
from lorakeet.engine.tuning.step_bench import StepBench, Workload, replay_ms
from lorakeet.kernels.triton.gpu import Gpu
from lorakeet.kernels.triton.launch_config import LaunchConfig, Table

logger = logging.getLogger(__name__)

_NOISE = 0.002
"""A candidate must win by this share of the step."""

_WORKLOADS = [
    (Workload(32), "decode|delta/decode|matmul|grouped(?!_lora)"),
    (Workload(8, query_len=1024), "prefill|delta/(scan|solve|conv)|grouped(?!_lora)|unfused"),
    (Workload(16, 16, query_len=512), "shrink|expand|grouped_lora"),
    *((Workload(16, 16, query_len=512, lora_rank=rank), "shrink|expand") for rank in (64, 256)),
    *((Workload(num_seqs), "matmul|grouped(?!_lora)|unfused") for num_seqs in (8, 64, 128, 256)),
    (Workload(1), "grouped(?!_lora)"),
    (Workload(128, 128), "shrink|expand|grouped_lora"),
    *(
        (Workload(num_seqs, with_adapter), "matmul|fused_lora")
        for num_seqs, with_adapter in [(32, 32), (32, 1), (8, 8), (1, 1), (64, 64)]
    ),
]
"""Each with the names that are tuned on it, unless an earlier workload has them."""


class _RecordingTable(dict[str, LaunchConfig | None]):
    """Records the names that are looked up."""

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self.names: dict[str, None] = {}

    def __getitem__(self, name: str) -> LaunchConfig | None:
        self.names[name] = None
        return super().get(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name]


@dataclass(frozen=True)
class TuningResult:
    name: str
    config: LaunchConfig | None
    before_ms: float
    after_ms: float


class Search:
    def __init__(self, bench: StepBench, gpu: Gpu, prefixes: tuple[str, ...]) -> None:
        """Tunes the names that start with one of `prefixes`; with none, all that the model uses."""
        self._bench, self._gpu = bench, gpu
        self.workloads: dict[str, Workload] = {}
        for workload, pattern in _WORKLOADS:
            # An adapter of a high rank on every expert would take gigabytes.
            if workload.lora_rank > 16 and bench.has_experts:
                continue
            for name in self._names_used(workload):
                if re.match(pattern, name) and name.startswith(prefixes or ""):
                    self.workloads.setdefault(name, workload)

    def run(self) -> Iterator[TuningResult]:
        """Each result goes into the GPU's table at once."""
        for name in self.workloads:
            self._compile(name)
            best = self._gpu.configs.get(name)
            before = best_ms = min(self._time(name, best) for _ in range(2))
            for config in candidates(name):
                if (
                    self._time(name, config) < best_ms * (1 - _NOISE)
                    and (again := self._time(name, config)) < best_ms
                ):
                    best, best_ms = config, again
            self._gpu.configs[name] = best
            yield TuningResult(name, best, before, best_ms)

    def _names_used(self, workload: Workload) -> list[str]:
        table = _RecordingTable(self._gpu.configs)
        with (gpu := replace(self._gpu, configs=table)).compile_only(torch.get_num_threads()):
            self._bench.step(gpu, workload)()
        # Only a matmul that has a config looks up its fused LoRA's, and it may be about to get one.
        matmuls = (re.fullmatch("matmul(|_fp8|_4bit)/.*/(few|many)", name) for name in table.names)
        fused = {f"fused_lora{found[1]}/{found[2]}": None for found in matmuls if found}
        return [*(name for name in table.names if name not in fused), *fused]

    def _compile(self, name: str) -> None:
        """All candidates in parallel, which timing them one by one would not do."""
        with (gpu := replace(self._gpu)).compile_only(torch.get_num_threads()):
            for config in candidates(name):
                gpu.configs = self._gpu.configs | {name: config}
                self._bench.step(gpu, self.workloads[name])()

    def _time(self, name: str, config: LaunchConfig | None) -> float:
        gpu = replace(self._gpu, configs=self._gpu.configs | {name: config})
        step = self._bench.step(gpu, self.workloads[name])
        try:
            ms = replay_ms(step)
        except OutOfResources:
            torch.cuda.synchronize()  # The kernels before that one still read the step's tables.
            return math.inf
        logger.debug("%s: %.4f ms with %s", name, ms, config)
        return ms
