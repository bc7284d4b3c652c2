"""A pool of workers that flows take turns on. Use it from one event loop at a time."""

import asyncio
import contextlib
import logging
import pickle
import socket
from collections import Counter, deque
from collections.abc import AsyncIterator
from typing import Any

from lorakeet.workers import pickling, sandbox
from lorakeet.workers.fork_server import (
    EXIT_CODE,
    HEADER,
    TOTAL_MEMORY_BYTES,
    TOTAL_MEMORY_EXIT,
    ForkServer,
    Limits,
)

logger = logging.getLogger(__name__)

_INLINE_RESULT_BYTES = 256 * 1024


class WorkerDiedError(Exception):
    """Its message completes "the job ...". `over_limit` is false for a crash."""

    def __init__(self, exit_code: int, limits: Limits) -> None:
        passed: dict[int, str] = {
            sandbox.TIME_LIMIT_EXIT: f"{limits.cpu_seconds:g} s of CPU time",
            sandbox.MEMORY_LIMIT_EXIT: f"{limits.memory_bytes >> 20} MiB of memory",
            TOTAL_MEMORY_EXIT: f"{TOTAL_MEMORY_BYTES >> 20} MiB of memory, together with other requests",
        }
        self.over_limit = exit_code in passed
        super().__init__(
            f"takes more than the limit of {passed[exit_code]}"
            if self.over_limit
            else f"ended its worker process, which {sandbox.describe_exit(exit_code)}"
        )


class Turns:
    """A semaphore whose waiters are served round-robin by flow."""

    def __init__(self, size: int, per_flow: int) -> None:
        self._size = size
        self._per_flow = per_flow
        self._running: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}
        """In the order of their turns."""

    @contextlib.asynccontextmanager
    async def take(self, flow: str) -> AsyncIterator[None]:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(flow, deque()).append(turn)
        self._grant()
        try:
            await turn
            yield
        finally:
            turn.cancel()
            if not turn.cancelled():
                self._running -= Counter([flow])
                if flow in self._waiting:
                    self._waiting[flow] = self._waiting.pop(flow)
                self._grant()

    def _grant(self) -> None:
        while self._running.total() < self._size:
            flow = next((each for each in self._waiting if self._running[each] < self._per_flow), None)
            if flow is None:
                return
            queue = self._waiting.pop(flow)
            if not (turn := queue.popleft()).cancelled():
                turn.set_result(None)
                self._running[flow] += 1
            if queue:
                self._waiting[flow] = queue


class Pool:
    def __init__(self, server: ForkServer, limits: Limits, size: int, per_flow: int | None = None) -> None:
        """Workers start when they are first needed."""
        self._server = server
        self._limits = limits
        self._turns = Turns(size, per_flow or size)
        self._idle: list[tuple[socket.socket, socket.socket]] = []

    async def run(self, job: bytes, flow: str) -> Any:
        """Calls a pickled function with the `Worker`, and returns or raises what it does.

        Raises WorkerDiedError if the job passes a limit or crashes. Cancelling this kills the worker.
        """
        async with self._turns.take(flow):
            jobs, control = self._take_worker()
            exiting = True
            try:
                await asyncio.get_running_loop().sock_sendall(jobs, HEADER.pack(len(job), False) + job)
                length, will_exit = HEADER.unpack(await _receive(jobs, HEADER.size))
                payload = await _receive(jobs, length)
                exiting = will_exit
            except (EOFError, ConnectionError):
                raise await self._death(control) from None
            finally:
                if exiting:
                    jobs.close()
                    control.close()
                else:
                    self._idle.append((jobs, control))
        is_small = len(payload) <= _INLINE_RESULT_BYTES
        result, error = (
            pickle.loads(payload) if is_small else await asyncio.to_thread(pickling.loads, payload)
        )
        if error is not None:
            raise error
        return result

    def _take_worker(self) -> tuple[socket.socket, socket.socket]:
        while self._idle:
            jobs, control = self._idle.pop()
            try:
                control.recv(1)
            except BlockingIOError:
                return jobs, control
            jobs.close()  # It was killed while idle.
            control.close()
        return self._server.fork(self._limits)

    async def _death(self, control: socket.socket) -> WorkerDiedError:
        try:
            (exit_code,) = EXIT_CODE.unpack(await _receive(control, EXIT_CODE.size))
        except (EOFError, ConnectionError):  # The fork server has died, and its workers with it.
            exit_code = sandbox.KILLED_EXIT
        error = WorkerDiedError(exit_code, self._limits)
        if not error.over_limit:
            logger.warning("A worker process %s", sandbox.describe_exit(exit_code))
        return error


async def _receive(sock: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := await asyncio.get_running_loop().sock_recv_into(sock, rest)):
            raise EOFError
        rest = rest[count:]
    return data
