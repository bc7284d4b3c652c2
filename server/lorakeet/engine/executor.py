"""Runs the model on all tensor-parallel ranks. Rank 0 is this process, and every other has its own.

Rank 0 schedules and samples. It sends each call to the other ranks through pipes, so all make the same calls
in the same order. Tensors travel through torch.distributed.
"""

import contextlib
import itertools
import logging
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np
from torch import Tensor, distributed

from lorakeet.adapters.allocator import Extent, Move
from lorakeet.adapters.metadata import AdapterMetadata, SquaredNorms
from lorakeet.engine import tp_worker
from lorakeet.engine.budget import Budget
from lorakeet.engine.config import EngineConfig
from lorakeet.engine.model_runner import ModelRunner
from lorakeet.engine.tp_worker import Call, outcome_of
from lorakeet.kernels.batch import Batch
from lorakeet.models.layout import Layout
from lorakeet.workers.sandbox import describe_exit

logger = logging.getLogger(__name__)

CLOSE_SECONDS = 10.0
"""After an error, a rank may be stuck in a collective. Shutdown then goes on without it after this long."""

_EXITING = threading.Lock()
"""Two threads may find a rank dead, and only one can collect its exit status."""

_Merge = Callable[[list[Any]], Any]


class _AllRanksTask:
    """Its future ends when every rank's task has: with the first rank's error, or with the results merged."""

    def __init__(self, tp_size: int, merge: _Merge) -> None:
        self.future: Future[Any] = Future()
        self._outcomes: dict[int, Any] = {}
        self._tp_size, self._merge, self._lock = tp_size, merge, threading.Lock()

    def set_outcome(self, tp_rank: int, outcome: Any) -> None:
        with self._lock:
            self._outcomes[tp_rank] = outcome
            if len(self._outcomes) < self._tp_size:
                return
        outcomes = [self._outcomes[rank] for rank in range(self._tp_size)]
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            self.future.set_exception(errors[0])
        else:
            self.future.set_result(self._merge(outcomes))


class Executor:
    def __init__(self, config: EngineConfig, layout: Layout, budget: Budget) -> None:
        self._workers: dict[Connection, BaseProcess] = {}
        self._tasks: dict[int, _AllRanksTask] = {}
        self._task_ids = itertools.count()
        self._closing = False
        self._cleanup = contextlib.ExitStack()
        try:
            if layout.tp_size > 1:
                self._start_workers(config, layout, budget)
            self.runner = ModelRunner(config, layout, budget)
            self._cleanup.callback(self.runner.close)
            if layout.tp_size > 1:
                tp_worker.barrier(self.runner)
        except BaseException:
            self._kill_workers()
            self.close()
            raise

    def forward(self, batch: Batch, all_logits: bool) -> None:
        self._call("forward", batch, all_logits)

    def logits(self, rows: list[int] | None) -> Tensor:
        logits: Tensor = self._call("logits", rows)
        return logits

    def set_threads(self, threads: int) -> None:
        self._call("set_threads", threads)

    def inspect(self, folder: str) -> Future[AdapterMetadata]:
        return self.runner.store.inspect(folder)

    def squared_norms(self, folder: str) -> Future[SquaredNorms]:
        def add(shards: list[SquaredNorms]) -> SquaredNorms:
            return {entry: np.sum([shard[entry] for shard in shards], axis=0) for entry in shards[0]}

        return self._start_task("store.squared_norms", folder, merge=add)

    def pack(self, folder: str, extents: list[Extent], squared_norms: SquaredNorms | None) -> Future[None]:
        return self._start_task("store.pack", folder, extents, squared_norms)

    def upload(self, extents: list[Extent], target: Extent) -> Future[None]:
        return self._start_task("store.upload", extents, target)

    def compact(self, moves: list[Move]) -> None:
        self._call("store.compact", moves)

    def close(self) -> None:
        """Every rank releases its graphs, and then all destroy the process group together."""
        if not self._workers:
            self._cleanup.close()
            return
        if not self._closing:
            self._closing = True
            self._send(None)
        closer = threading.Thread(target=self._cleanup.close, name="close", daemon=True)
        closer.start()
        closer.join(CLOSE_SECONDS)
        if closer.is_alive():
            logger.error("The process group did not shut down within %g s", CLOSE_SECONDS)
        else:
            for process in self._workers.values():
                process.join(CLOSE_SECONDS)
        self._kill_workers()
        # This goes last: a rank that is still leaving the group would wait minutes for its file to reappear.
        self._rendezvous.cleanup()

    def _start_workers(self, config: EngineConfig, layout: Layout, budget: Budget) -> None:
        self._rendezvous = tempfile.TemporaryDirectory(prefix="lorakeet-ranks-")
        rendezvous_folder = self._rendezvous.name
        context = multiprocessing.get_context("spawn")
        for tp_rank in range(1, layout.tp_size):
            ours, theirs = context.Pipe()
            arguments = (config, replace(layout, tp_rank=tp_rank), budget, rendezvous_folder, theirs)
            process = context.Process(
                target=tp_worker.main, args=arguments, name=f"Rank {tp_rank}", daemon=True
            )
            process.start()
            theirs.close()
            self._workers[ours] = process
        threading.Thread(target=self._receive_outcomes, name="ranks", daemon=True).start()
        tp_worker.init_process_group(config, layout, budget, rendezvous_folder)
        self._cleanup.callback(distributed.destroy_process_group)

    def _kill_workers(self) -> None:
        self._closing = True
        for process in self._workers.values():
            process.kill()
            process.join()

    def _receive_outcomes(self) -> None:
        while True:
            for pipe in wait(list(self._workers)):
                assert isinstance(pipe, Connection)
                try:
                    task_id, tp_rank, outcome = pipe.recv()
                except (EOFError, OSError):
                    if self._closing:
                        return
                    _exit_with(self._workers[pipe])
                self._tasks[task_id].set_outcome(tp_rank, outcome)

    def _send(self, call: Call | None) -> None:
        for pipe, process in self._workers.items():
            try:
                pipe.send(call)
            except OSError:
                _exit_with(process)

    def _call(self, method: str, *arguments: object, task_id: int | None = None) -> Any:
        self._send(Call(method, arguments, task_id))
        return attrgetter(method)(self.runner)(*arguments)

    def _start_task(self, method: str, *arguments: object, merge: _Merge = lambda _: None) -> Future[Any]:
        task_id = next(self._task_ids)
        task = self._tasks[task_id] = _AllRanksTask(len(self._workers) + 1, merge)
        task.future.add_done_callback(lambda _: self._tasks.pop(task_id))
        local: Future[Any] = self._call(method, *arguments, task_id=task_id)
        local.add_done_callback(
            lambda future: None if future.cancelled() else task.set_outcome(0, outcome_of(future))
        )
        return task.future


def _exit_with(dead: BaseProcess) -> NoReturn:
    """A collective may never return, so no exception could reach the step loop, nor any shutdown finish."""
    _EXITING.acquire()
    dead.join(1)
    cause = "has closed its pipe" if dead.exitcode is None else describe_exit(dead.exitcode)
    logger.critical("%s %s, and the engine ends with it", dead.name, cause)
    os._exit(1)
