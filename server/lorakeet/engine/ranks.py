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
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, distributed

from lorakeet.adapters.space import Extent, Move
from lorakeet.common import logs
from lorakeet.engine.budget import Budget
from lorakeet.engine.config import EngineConfig
from lorakeet.engine.runner import Runner
from lorakeet.kernels.batch import Batch
from lorakeet.models.layout import Layout

logger = logging.getLogger(__name__)


def _join(layout: Layout, budget: Budget, meeting: str) -> None:
    # The ranks share a machine, so they need not listen on its network.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    backend = "nccl" if budget.device_type == "cuda" else "gloo"
    distributed.init_process_group(
        backend, f"file://{meeting}/ranks", rank=layout.rank, world_size=layout.ranks
    )


@torch.no_grad()
def _follow(config: EngineConfig, layout: Layout, budget: Budget, meeting: str, pipe: Connection) -> None:
    """The whole life of a further rank."""
    logs.configure()
    leader = multiprocessing.parent_process()
    assert leader
    # A collective with a dead peer may never return, so this cannot be left to the loop below.
    threading.Thread(target=lambda: (leader.join(), os._exit(1)), daemon=True).start()
    _join(layout, budget, meeting)
    runner, lock = Runner(config, layout, budget), threading.Lock()

    def answer(ticket: int, task: Future[None]) -> None:
        with lock:
            pipe.send((ticket, task.exception()))

    distributed.barrier()
    with contextlib.suppress(EOFError):
        while True:
            method, arguments, ticket = pipe.recv()
            result = attrgetter(method)(runner)(*arguments)
            if ticket is not None:
                result.add_done_callback(lambda task, ticket=ticket: answer(ticket, task))


class _Gathering:
    """A task that ends when every rank's has, with the first error of any."""

    def __init__(self, ranks: int) -> None:
        self.future: Future[None] = Future()
        self._errors: list[BaseException | None] = []
        self._ranks, self._lock = ranks, threading.Lock()

    def arrive(self, error: BaseException | None) -> None:
        with self._lock:
            self._errors.append(error)
            if len(self._errors) < self._ranks:
                return
        if first := next(filter(None, self._errors), None):
            self.future.set_exception(first)
        else:
            self.future.set_result(None)


class Ranks:
    """The first rank, which runs in this process, and the processes of the others."""

    def __init__(self, config: EngineConfig, layout: Layout, budget: Budget) -> None:
        self._pipes: list[Connection] = []
        self._processes: list[multiprocessing.process.BaseProcess] = []
        self._gatherings: dict[int, _Gathering] = {}
        self._tickets = itertools.count()
        self._closing = False
        self._cleanup = contextlib.ExitStack()
        try:
            if layout.ranks > 1:
                self._spawn(config, layout, budget)
            self.first = Runner(config, layout, budget)
            self._cleanup.callback(self.first.store.close)
            if layout.ranks > 1:
                distributed.barrier()
        except BaseException:
            self.close()
            raise

    def _spawn(self, config: EngineConfig, layout: Layout, budget: Budget) -> None:
        meeting = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lorakeet-ranks-"))
        context = multiprocessing.get_context("spawn")
        for rank in range(1, layout.ranks):
            ours, theirs = context.Pipe()
            arguments = (config, replace(layout, rank=rank), budget, meeting, theirs)
            process = context.Process(target=_follow, args=arguments, name=f"rank {rank}", daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        threading.Thread(target=self._listen, name="ranks", daemon=True).start()
        _join(layout, budget, meeting)
        self._cleanup.callback(distributed.destroy_process_group)

    def _listen(self) -> None:
        while True:
            for pipe in wait(self._pipes):
                assert isinstance(pipe, Connection)
                try:
                    ticket, error = pipe.recv()
                except (EOFError, OSError):
                    if self._closing:
                        return
                    # The step loop may be inside a collective that will never return.
                    logger.critical(
                        "Rank %d has died, and the engine ends with it", self._pipes.index(pipe) + 1
                    )
                    os._exit(1)
                self._gatherings[ticket].arrive(error)

    def _call(self, method: str, *arguments: object, ticket: int | None = None) -> Any:
        for pipe in self._pipes:
            pipe.send((method, arguments, ticket))
        return attrgetter(method)(self.first)(*arguments)

    def _gather(self, method: str, *arguments: object) -> Future[None]:
        ticket = next(self._tickets)
        gathering = self._gatherings[ticket] = _Gathering(len(self._pipes) + 1)
        gathering.future.add_done_callback(lambda _: self._gatherings.pop(ticket))
        own: Future[None] = self._call(method, *arguments, ticket=ticket)
        own.add_done_callback(lambda task: task.cancelled() or gathering.arrive(task.exception()))
        return gathering.future

    def forward(self, batch: Batch) -> None:
        self._call("forward", batch)

    def logits(self, rows: list[int] | None) -> Tensor:
        logits: Tensor = self._call("logits", rows)
        return logits

    def set_threads(self, threads: int) -> None:
        self._call("set_threads", threads)

    def measure(self, folder: str) -> Future[tuple[int, int]]:
        return self.first.store.measure(folder)

    def pack(self, folder: str, extents: list[Extent]) -> Future[None]:
        return self._gather("store.pack", folder, extents)

    def upload(self, extents: list[Extent], target: Extent) -> Future[None]:
        return self._gather("store.upload", extents, target)

    def slide(self, moves: list[Move]) -> None:
        self._call("store.slide", moves)

    def close(self) -> None:
        self._closing = True
        for process in self._processes:
            process.kill()
            process.join()
        self._cleanup.close()
