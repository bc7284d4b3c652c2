"""Tensor parallelism: the first rank decides, and every rank makes the same calls in the same order.

Calls travel through pipes; tensors through torch.distributed.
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
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from lorakeet.adapters.allocator import Extent, Move
from lorakeet.adapters.metadata import AdapterMetadata, SquaredNorms
from lorakeet.common import logs
from lorakeet.engine.budget import Budget
from lorakeet.engine.config import EngineConfig
from lorakeet.engine.model_runner import ModelRunner
from lorakeet.kernels.batch import Batch
from lorakeet.models.layout import Layout

logger = logging.getLogger(__name__)

_Merge = Callable[[list[Any]], Any]


def _join(config: EngineConfig, layout: Layout, budget: Budget, meeting: str) -> None:
    # The ranks share a machine, so they need not listen on its network.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    backend = "nccl" if budget.device_type == "cuda" and not config.share_gpu else "gloo"
    distributed.init_process_group(
        backend, f"file://{meeting}/ranks", rank=layout.tp_rank, world_size=layout.tp_size
    )


def _end_with_leader() -> None:
    """A collective with a dead peer may never return, so this needs a thread of its own."""
    leader = multiprocessing.parent_process()
    assert leader
    leader.join()
    os._exit(1)


@torch.no_grad()
def _follow(config: EngineConfig, layout: Layout, budget: Budget, meeting: str, pipe: Connection) -> None:
    """The whole life of a further rank."""
    logs.configure()
    threading.Thread(target=_end_with_leader, daemon=True).start()
    _join(config, layout, budget, meeting)
    runner, lock = ModelRunner(config, layout, budget), threading.Lock()

    def answer(ticket: int, task: Future[Any]) -> None:
        with lock:
            pipe.send((ticket, layout.tp_rank, _outcome(task)))

    distributed.barrier()
    with contextlib.suppress(EOFError):
        while True:
            method, arguments, ticket = pipe.recv()
            result = attrgetter(method)(runner)(*arguments)
            if ticket is not None:
                result.add_done_callback(lambda task, ticket=ticket: answer(ticket, task))


def _outcome(task: Future[Any]) -> Any:
    return task.exception() or task.result()


class _Gathering:
    """A task that ends when every rank's has: with the first error of any, or with their results merged."""

    def __init__(self, ranks: int, merge: _Merge) -> None:
        self.future: Future[Any] = Future()
        self._outcomes: dict[int, Any] = {}
        self._ranks, self._merge, self._lock = ranks, merge, threading.Lock()

    def arrive(self, rank: int, outcome: Any) -> None:
        with self._lock:
            self._outcomes[rank] = outcome
            if len(self._outcomes) < self._ranks:
                return
        outcomes = [self._outcomes[rank] for rank in range(self._ranks)]
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            self.future.set_exception(errors[0])
        else:
            self.future.set_result(self._merge(outcomes))


class Executor:
    """The first rank, which runs in this process, and the processes of the others."""

    def __init__(self, config: EngineConfig, layout: Layout, budget: Budget) -> None:
        self._pipes: list[Connection] = []
        self._processes: list[multiprocessing.process.BaseProcess] = []
        self._gatherings: dict[int, _Gathering] = {}
        self._tickets = itertools.count()
        self._closing = False
        self._cleanup = contextlib.ExitStack()
        try:
            if layout.tp_size > 1:
                self._spawn(config, layout, budget)
            self.first = ModelRunner(config, layout, budget)
            self._cleanup.callback(self.first.store.close)
            if layout.tp_size > 1:
                distributed.barrier()
        except BaseException:
            self.close()
            raise

    def _spawn(self, config: EngineConfig, layout: Layout, budget: Budget) -> None:
        meeting = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lorakeet-ranks-"))
        context = multiprocessing.get_context("spawn")
        for rank in range(1, layout.tp_size):
            ours, theirs = context.Pipe()
            arguments = (config, replace(layout, tp_rank=rank), budget, meeting, theirs)
            process = context.Process(target=_follow, args=arguments, name=f"rank {rank}", daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        threading.Thread(target=self._listen, name="ranks", daemon=True).start()
        _join(config, layout, budget, meeting)
        self._cleanup.callback(distributed.destroy_process_group)

    def _listen(self) -> None:
        while True:
            for pipe in wait(self._pipes):
                assert isinstance(pipe, Connection)
                try:
                    ticket, rank, outcome = pipe.recv()
                except (EOFError, OSError):
                    if self._closing:
                        return
                    # The step loop may be inside a collective that will never return.
                    logger.critical(
                        "Rank %d has died, and the engine ends with it", self._pipes.index(pipe) + 1
                    )
                    os._exit(1)
                self._gatherings[ticket].arrive(rank, outcome)

    def _call(self, method: str, *arguments: object, ticket: int | None = None) -> Any:
        for pipe in self._pipes:
            pipe.send((method, arguments, ticket))
        return attrgetter(method)(self.first)(*arguments)

    def _gather(self, method: str, *arguments: object, merge: _Merge = lambda _: None) -> Future[Any]:
        ticket = next(self._tickets)
        gathering = self._gatherings[ticket] = _Gathering(len(self._pipes) + 1, merge)
        gathering.future.add_done_callback(lambda _: self._gatherings.pop(ticket))
        own: Future[Any] = self._call(method, *arguments, ticket=ticket)
        own.add_done_callback(lambda task: None if task.cancelled() else gathering.arrive(0, _outcome(task)))
        return gathering.future

    def forward(self, batch: Batch) -> None:
        self._call("forward", batch)

    def logits(self, rows: list[int] | None) -> Tensor:
        logits: Tensor = self._call("logits", rows)
        return logits

    def set_threads(self, threads: int) -> None:
        self._call("set_threads", threads)

    def inspect(self, folder: str) -> Future[AdapterMetadata]:
        return self.first.store.inspect(folder)

    def squared_norms(self, folder: str) -> Future[SquaredNorms]:
        def add(shares: list[SquaredNorms]) -> SquaredNorms:
            return {entry: np.sum([share[entry] for share in shares], axis=0) for entry in shares[0]}

        return self._gather("store.squared_norms", folder, merge=add)

    def pack(self, folder: str, extents: list[Extent], squared_norms: SquaredNorms | None) -> Future[None]:
        return self._gather("store.pack", folder, extents, squared_norms)

    def upload(self, extents: list[Extent], target: Extent) -> Future[None]:
        return self._gather("store.upload", extents, target)

    def compact(self, moves: list[Move]) -> None:
        self._call("store.compact", moves)

    def close(self) -> None:
        self._closing = True
        for process in self._processes:
            process.kill()
            process.join()
        self._cleanup.close()
