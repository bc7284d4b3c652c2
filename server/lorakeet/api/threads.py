"""Applies the CPU budget to this process and the engine's, tracks changes of the limit, and reports them.

Make a `ThreadManager` before anything imports torch, numpy or tokenizers: they size their pools at import.
"""

import asyncio
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import anyio.to_thread
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet.common import cpu
from lorakeet.common.catalog import CpuReport
from lorakeet.common.cgroup import Cgroup
from lorakeet.engine.client import EngineClient
from lorakeet.engine.messages import SchedulerStats, SetThreads

logger = logging.getLogger(__name__)

# Threads of the two executors mostly wait on files and name look-ups, so a few more do no harm.
_WAITING_THREADS = 2
# By default an idle OpenMP thread spins for milliseconds. That uses up the CPU quota, and on a busy machine
# it takes the core from the very thread that it is waiting for, at every operation of a step.
_SPINS = "1000"


class ThreadManager(Collector):
    def __init__(self, ranks: int, threads: int | None = None, cgroup: Cgroup | None = None) -> None:
        self._ranks, self._threads, self._cgroup = ranks, threads, cgroup or Cgroup()
        self._environment = dict(os.environ)
        self.budget = self._plan(self._cgroup.cores())
        os.environ.update(self.budget.environment)
        if "OMP_WAIT_POLICY" not in os.environ:
            os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)
        self._pools = {"intra_op": self.budget.threads, **self.budget.pools}

    async def follow(self, engine: EngineClient, every_seconds: float = 2.0) -> None:
        """Runs until it is cancelled."""
        self._pools["intra_op"] = engine.info.threads
        engine.subscribe(SchedulerStats, lambda stats: self._pools.update(intra_op=stats.threads))
        self._size_executors()
        while True:
            await asyncio.sleep(every_seconds)
            if (cores := self._cgroup.cores()) != self.budget.cores:
                self.budget = self._plan(cores)
                engine.send(SetThreads(self.budget.threads))
                self._size_executors()

    def report(self) -> CpuReport:
        throttling = self._cgroup.throttling()
        return CpuReport(
            limit_cores=self.budget.cores,
            threads_per_rank=self._pools["intra_op"],
            periods=throttling.periods,
            throttled_periods=throttling.throttled_periods,
        )

    def collect(self) -> Iterator[Metric]:
        throttling = self._cgroup.throttling()
        yield GaugeMetricFamily(
            "lorakeet_cpu_limit_cores", "The least of the CPU quota and the affinity mask", self.budget.cores
        )
        yield CounterMetricFamily(
            "lorakeet_cpu_periods", "Scheduler periods under a CPU quota", throttling.periods
        )
        yield CounterMetricFamily(
            "lorakeet_cpu_throttled_periods",
            "Periods in which the quota ran out",
            throttling.throttled_periods,
        )
        yield CounterMetricFamily(
            "lorakeet_cpu_throttled_seconds",
            "Time spent waiting for the next period",
            throttling.throttled_seconds,
        )
        pools = GaugeMetricFamily("lorakeet_threads", "The size of each thread pool", labels=["pool"])
        for pool, size in self._pools.items():
            pools.add_metric([pool], size)
        yield pools

    def _plan(self, cores: float) -> cpu.Budget:
        budget = cpu.budget(cores, self._ranks, self._threads, self._environment)
        logger.info(
            "CPU limit: %g cores; ranks: %d; threads per rank: %d", cores, self._ranks, budget.threads
        )
        for warning in budget.warnings:
            logger.warning("%s", warning)
        return budget

    def _size_executors(self) -> None:
        size = self.budget.front_end + _WAITING_THREADS
        if size != self._pools.get("executor"):
            self._pools["executor"] = anyio.to_thread.current_default_thread_limiter().total_tokens = size
            # The old executor ends its threads once its work is done and nothing refers to it.
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(size))
