"""The engine's handle on the grammar processes. Use it from one thread; only `poll` ever waits."""

import itertools
import logging
import mmap
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from lorakeet.engine.structured import protocol
from lorakeet.engine.structured.protocol import Add, Advance, Remove, Results, Settings
from lorakeet.workers.channel import Channel, ChannelClosedError
from lorakeet.workers.sandbox import describe_exit

logger = logging.getLogger(__name__)

_decode = msgspec.msgpack.Decoder(Results).decode


@dataclass(slots=True)
class _Request:
    id: int
    handle: int
    vocab_size: int
    bitmask: NDArray[np.int32] | None = None


class _SupervisorProcess:
    def __init__(self, model_folder: Path, eos_token_id: int | None, threads: int) -> None:
        ours, theirs = socket.socketpair()
        # A memfd, because containers have a small /dev/shm and a read-only root.
        with theirs, os.fdopen(os.memfd_create("lorakeet-bitmasks"), "r+b") as memory:
            memory.truncate(protocol.SHARED_MEMORY_BYTES)
            self.memory = mmap.mmap(memory.fileno(), 0)
            settings = Settings(
                model_folder=str(model_folder),
                eos_token_id=eos_token_id,
                threads=threads,
                socket_fd=theirs.fileno(),
                memory_fd=memory.fileno(),
            )
            module = "lorakeet.engine.structured.supervisor"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, msgspec.json.encode(settings)],
                stdin=subprocess.DEVNULL,
                pass_fds=[settings.socket_fd, settings.memory_fd],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"},
            )
        self.channel = Channel(ours)
        self.last_grammar: str | None = None

    def close(self) -> int:
        """Returns the exit code. The kernel kills the supervisor's descendants with it."""
        self._process.kill()
        self.channel.socket.close()
        return self._process.wait()


class GrammarManager:
    def __init__(
        self, model_folder: Path, vocab_size: int, eos_token_id: int | list[int] | None, threads: int
    ) -> None:
        """`threads` is the number of cores that the engine may use. Each `add` gives its own `vocab_size`."""
        self._model_folder = model_folder
        self._eos_token_id = eos_token_id[0] if isinstance(eos_token_id, list) else eos_token_id
        self._threads = threads
        self._supervisor: _SupervisorProcess | None = None
        self._handles = itertools.count(1)
        self._by_id: dict[int, _Request] = {}
        self._by_handle: dict[int, _Request] = {}

    def add(
        self,
        request_id: int,
        grammar: str,
        adapter_folder: str | None,
        vocab_size: int,
        stop_token_ids: tuple[int, ...],
    ) -> None:
        """Starts compiling the grammar and computing its first bitmask."""
        if self._supervisor is None:
            self._supervisor = _SupervisorProcess(self._model_folder, self._eos_token_id, self._threads)
        supervisor = self._supervisor
        request = _Request(request_id, next(self._handles), vocab_size)
        self._by_id[request_id] = self._by_handle[request.handle] = request
        text = None if grammar == supervisor.last_grammar else grammar
        supervisor.last_grammar = grammar
        supervisor.channel.send(Add(request.handle, text, adapter_folder, vocab_size, stop_token_ids))

    def advance(self, tokens: dict[int, int]) -> None:
        """Starts the next bitmasks, given the new token of requests whose bitmask was ready."""
        requests = self._by_id
        by_handle = {requests[id].handle: token for id, token in tokens.items() if id in requests}
        if by_handle and self._supervisor:
            self._supervisor.channel.send(Advance(by_handle))

    def remove(self, request_id: int) -> None:
        """Also ends any work in progress for the request. An unknown id is ignored."""
        if (request := self._by_id.pop(request_id, None)) and self._supervisor:
            del self._by_handle[request.handle]
            self._supervisor.channel.send(Remove(request.handle))

    def poll(self, timeout: float = 0.0) -> list[tuple[int, str | None]]:
        """Returns (id, None) for each bitmask that became ready, and (id, message) for each failed request.

        A failed request is removed. Waits up to `timeout` for the first result, unless there is no request.
        """
        deadline = time.monotonic() + timeout
        news: list[tuple[int, str | None]] = []
        while self._supervisor and self._by_id:
            try:
                payloads = self._supervisor.channel.receive(timeout)
            except ChannelClosedError:
                return self._fail_all(self._supervisor)
            for payload in payloads:
                news += self._apply(_decode(payload), self._supervisor.memory)
            if news or (timeout := deadline - time.monotonic()) <= 0:
                break
        return news

    def bitmask(self, request_id: int) -> NDArray[np.int32]:
        """Bit `t % 32` of word `t // 32` allows token t; there are `ceil(vocab_size / 32)` words.

        This is a view of shared memory, valid from when it is ready until `advance` or `remove`.
        """
        bitmask = self._by_id[request_id].bitmask
        assert bitmask is not None
        return bitmask

    def close(self) -> None:
        if self._supervisor:
            self._supervisor.close()
        self._supervisor = None
        self._by_id.clear()
        self._by_handle.clear()

    def _apply(self, results: Results, memory: mmap.mmap) -> list[tuple[int, str | None]]:
        requests = self._by_handle
        for handle, offset in results.offsets.items():
            if request := requests.get(handle):
                words = protocol.bitmask_bytes(request.vocab_size) // 4
                request.bitmask = np.frombuffer(memory, np.int32, words, offset)
        news: list[tuple[int, str | None]] = [
            (requests[handle].id, None) for handle in results.ready if handle in requests
        ]
        for handle, message in results.failed.items():
            if request := requests.pop(handle, None):
                del self._by_id[request.id]
                news.append((request.id, message))
        return news

    def _fail_all(self, supervisor: _SupervisorProcess) -> list[tuple[int, str | None]]:
        """The next `add` starts a new supervisor."""
        cause = describe_exit(supervisor.close())
        logger.error("The grammar supervisor %s", cause)
        failed = list(self._by_id)
        self.close()
        return [(id, f"the process that enforces grammars {cause}. Send the request again") for id in failed]
