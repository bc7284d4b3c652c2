"""Worker processes that run pickled jobs under limits on CPU time and memory.

The fork server is a fork of the process that creates it, and each worker is a fork of the fork server. So a
worker starts in milliseconds, and shares the imports and the `context` object that its creator had by then.

Each worker comes with two sockets. Jobs and results pass over one. On the other, the fork server reports the
worker's exit code, and closing it has the worker killed.
"""

import contextlib
import functools
import os
import pickle
import select
import signal
import socket
import struct
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lorakeet.workers import sandbox

TOTAL_MEMORY_BYTES = 1 << 30
"""What all workers together may allocate. Past it the largest is killed, with `TOTAL_MEMORY_EXIT`."""
TOTAL_MEMORY_EXIT = -signal.SIGUSR1

HEADER = struct.Struct("<Q?")
"""Precedes each pickle: its length and, for a result, whether the worker is exiting after it."""
EXIT_CODE = struct.Struct("<i")

_MAX_GROWTH_BYTES = 32 << 20
"""A worker that a job has grown by more than this exits, which returns the memory."""
_MEASURE_AFTER_SECONDS = 0.01
_CHECK_TOTAL_MILLISECONDS = 50


@dataclass(frozen=True)
class Limits:
    cpu_seconds: float
    """For each job."""
    memory_bytes: int
    niceness: int = 0


class Worker:
    """A worker's own state. Each job is called with it."""

    def __init__(self, context: Any, limits: Limits) -> None:
        self.context = context
        self._limits = limits
        self._baseline_bytes = 0

    @contextlib.contextmanager
    def caching(self, limits: Limits) -> Iterator[None]:
        """Runs a block that fills a cache for later jobs under `limits`, and does not charge the job."""
        sandbox.limit_memory(limits.memory_bytes)
        sandbox.limit_cpu_time(limits.cpu_seconds)
        try:
            yield
        finally:
            self._reset_memory_limit()
            sandbox.limit_cpu_time(self._limits.cpu_seconds)

    def run(self, sock: socket.socket) -> None:
        sandbox.make_expendable()
        sandbox.silence_stderr()
        os.nice(self._limits.niceness)
        self._reset_memory_limit()
        reader, exiting = sock.makefile("rb"), False
        while not exiting and (header := reader.read(HEADER.size)):
            started = time.monotonic()
            sandbox.limit_cpu_time(self._limits.cpu_seconds)
            result = self._run_job(reader.read(HEADER.unpack(header)[0]))
            sandbox.limit_cpu_time(0)
            if time.monotonic() - started > _MEASURE_AFTER_SECONDS:
                exiting = sandbox.anonymous_memory(os.getpid()) > self._baseline_bytes + _MAX_GROWTH_BYTES
            sock.sendall(HEADER.pack(len(result), exiting) + result)

    def _run_job(self, job: bytes) -> bytes:
        """Returns the pickle of the job's result and its exception, one of which is None."""
        try:
            return pickle.dumps((pickle.loads(job)(self), None))
        except MemoryError:
            raise
        except Exception as error:
            return pickle.dumps((None, error))

    def _reset_memory_limit(self) -> None:
        sandbox.limit_memory(self._limits.memory_bytes)
        self._baseline_bytes = sandbox.anonymous_memory(os.getpid())


class ForkServer:
    def __init__(self, context: object) -> None:
        """Create it on a thread that outlives it, while no other thread is importing or holds a lock."""
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # idle threads
            pid = sandbox.fork(functools.partial(_serve, theirs, context), keep_fds=[theirs.fileno()])
        self.close = weakref.finalize(self, _stop, self._socket, pid)

    @property
    def alive(self) -> bool:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)  # It sends nothing, so this means that it has exited.
        return not poller.poll(0)

    def fork(self, limits: Limits) -> tuple[socket.socket, socket.socket]:
        """Returns a new worker's sockets for jobs and for its exit code, without waiting for it."""
        (jobs, their_jobs), (control, their_control) = socket.socketpair(), socket.socketpair()
        # If the fork server has died, both sockets read as closed.
        with their_jobs, their_control, contextlib.suppress(ConnectionError):
            socket.send_fds(
                self._socket, [pickle.dumps(limits)], [their_jobs.fileno(), their_control.fileno()]
            )
        jobs.setblocking(False)
        control.setblocking(False)
        return jobs, control


def _stop(sock: socket.socket, pid: int) -> None:
    sock.close()
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def _serve(sock: socket.socket, context: object) -> None:
    signal.set_wakeup_fd(-1)
    sandbox.ignore_stop_signals()
    sandbox.prepare_heap_for_workers()
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    # By both of the descriptors that are watched for each: its pid, its control socket and its exit pipe.
    workers: dict[int, tuple[int, int, int]] = {}
    while True:
        events = poller.poll(_CHECK_TOTAL_MILLISECONDS if workers else None)
        _limit_total_memory({pid for pid, _, _ in workers.values()})
        if not events:
            continue
        fd = events[0][0]
        if fd in workers:  # The worker has exited, or is no longer wanted.
            pid, control, exit_pipe = workers[fd]
            os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(ConnectionError):
                os.write(control, EXIT_CODE.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
            for each in (control, exit_pipe):
                poller.unregister(each)
                os.close(each)
                del workers[each]
            continue
        packet, fds, _, _ = socket.recv_fds(sock, 4096, 2)
        if not packet:
            return
        (jobs, control), (exit_pipe, held_by_worker) = fds, os.pipe()
        with socket.socket(fileno=jobs) as theirs:
            main: Callable[[], None] = functools.partial(Worker(context, pickle.loads(packet)).run, theirs)
            pid = sandbox.fork(main, keep_fds=[jobs, held_by_worker])
        os.close(held_by_worker)
        for each in (control, exit_pipe):
            poller.register(each, select.POLLIN)
            workers[each] = pid, control, exit_pipe


def _limit_total_memory(pids: set[int]) -> None:
    inherited = sandbox.anonymous_memory(os.getpid())
    grown = {pid: max(sandbox.anonymous_memory(pid) - inherited, 0) for pid in pids}
    if sum(grown.values()) > TOTAL_MEMORY_BYTES:
        os.kill(max(grown, key=grown.__getitem__), -TOTAL_MEMORY_EXIT)
