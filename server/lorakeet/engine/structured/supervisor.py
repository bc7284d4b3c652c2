"""The supervisor: places requests on workers, relays their results, and deals with workers that die.

A worker has one of three roles:

- A new grammar is first compiled on the *trial* worker, where no running request can be hurt.
- If that is quick, its requests are spread over the *shared* workers, which cache it.
- A grammar that crashes either kind of worker, or runs past their short CPU timer, gets a *dedicated* worker
  with the full limits. Only a failure there fails a request.

The supervisor keeps every request's tokens, so it can rebuild any request on another worker by replaying
them. It never calls llguidance itself.
"""

import contextlib
import itertools
import logging
import select
import socket
import sys
import time

import msgspec

from lorakeet.common import logs
from lorakeet.engine.structured import limits, protocol
from lorakeet.engine.structured.fork_servers import ForkServers, TokenizerError
from lorakeet.engine.structured.processes import (
    Grammar,
    Request,
    Role,
    SharedMemory,
    TokenizerProcess,
    VocabularyKey,
    WorkerProcess,
)
from lorakeet.engine.structured.protocol import Add, Advance, Remove, Results, Settings
from lorakeet.workers import sandbox
from lorakeet.workers.channel import Channel, ChannelClosedError

logger = logging.getLogger("lorakeet.engine.structured")

_TICK_SECONDS = 0.02
_OWN_MEMORY_BYTES = 64 * limits.MIB
"""Set aside for this process, and for what workers can allocate between two ticks."""

_TOO_SLOW = (
    f"the grammar takes more than the limit of {limits.CPU_SECONDS:g} s of CPU time to compile, or to check "
    "one token. Simplify the schema or the regex"
)
_TOO_LARGE = (
    f"the grammar takes more than the limit of {limits.WORKER_MEMORY_BYTES >> 20} MiB of memory. "
    "Simplify the schema or the regex"
)
_TOO_LARGE_TOGETHER = (
    f"the grammars in use take more than the limit of {limits.HOST_MEMORY_BYTES >> 20} MiB of memory, and "
    "this one is the largest. Simplify the schema or the regex, or try again later"
)
_TOO_LATE = (
    f"the grammar was not ready within the limit of {limits.WAIT_SECONDS:g} s, because the server is busy "
    "with costly grammars. Simplify the schema or the regex, or try again later"
)

_decode_command = msgspec.msgpack.Decoder(protocol.EngineCommand).decode
_decode_results = msgspec.msgpack.Decoder(Results).decode


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._engine = Channel(socket.socket(fileno=settings.socket_fd))
        self._memory = SharedMemory(settings.memory_fd)
        self._servers = ForkServers(settings, self._memory)
        self._max_shared_workers = min(max(settings.threads // 2, 1), limits.SHARED_WORKERS)
        self._cores_for_slow_work = max(settings.threads // 4, 1)
        self._workers: list[WorkerProcess] = []
        self._requests: dict[int, Request] = {}
        self._waiting: dict[int, Request] = {}
        """Requests whose next bitmask is due, and that have no worker."""
        self._may_place = False
        """Something has changed that may let a waiting request start."""
        self._last_turn: dict[str | None, float] = {}
        """When each adapter last had a grammar sent to a trial or dedicated worker."""
        self._grammars: dict[tuple[VocabularyKey, str], Grammar] = {}
        """Least recently used first."""
        self._grammar_ids = itertools.count()
        self._last_text = ""
        self._results = Results()

    def run(self) -> None:
        """Raises ChannelClosedError when the engine has gone."""
        next_tick = 0.0
        while True:
            busy = self._requests or not all(process.ready for process in self._servers.processes)
            self._handle_sockets(_TICK_SECONDS if busy else None)
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + _TICK_SECONDS
                self._enforce_deadlines(now)
                self._enforce_memory_budget()
                self._share_cpu()
            if self._may_place:
                self._place_waiting()
            for worker in self._workers:
                worker.flush()
            if self._results:
                self._engine.send(self._results)
                self._results = Results()

    def _handle_sockets(self, timeout: float | None) -> None:
        poller, processes = select.poll(), self._servers.processes
        for channel in (self._engine, *(worker.channel for worker in self._workers)):
            poller.register(channel.socket, channel.poll_events)
        for process in processes:
            poller.register(process.socket, select.POLLIN)
        active = dict(poller.poll(None if timeout is None else timeout * 1000))
        for process in processes:
            if process.socket.fileno() in active:
                self._servers.on_readable(process)
                self._may_place = True
        for worker in [worker for worker in self._workers if worker.channel.socket.fileno() in active]:
            try:
                for payload in worker.channel.receive():
                    self._on_results(worker, _decode_results(payload))
            except ChannelClosedError:
                self._on_death(worker)
        if self._engine.socket.fileno() in active:
            for payload in self._engine.receive():
                self._on_command(_decode_command(payload))

    # Events

    def _on_command(self, command: protocol.EngineCommand) -> None:
        now = time.monotonic()
        match command:
            case Advance(tokens):
                for handle, token in tokens.items():
                    if request := self._requests.get(handle):
                        request.tokens.append(token)
                        request.due_since = now
                        if request.worker:
                            request.worker.advance(handle, token)
                        else:
                            self._wait(request)
            case Add():
                self._last_text = self._last_text if command.grammar is None else command.grammar
                request = self._requests[command.handle] = Request(
                    handle=command.handle,
                    text=self._last_text,
                    adapter_folder=command.adapter_folder,
                    vocab_size=command.vocab_size,
                    stop_token_ids=command.stop_token_ids,
                    offset=self._memory.allocate(protocol.bitmask_bytes(command.vocab_size)),
                    due_since=now,
                )
                self._results.offsets[request.handle] = request.offset
                self._wait(request)
            case Remove(handle) if handle in self._requests:
                self._remove(self._requests[handle])

    def _on_results(self, worker: WorkerProcess, results: Results) -> None:
        for handle in results.ready:
            if request := worker.requests.get(handle):
                request.due_since = None
                worker.pending -= 1
                worker.has_answered = True
                self._results.ready.append(handle)
                if worker.role == "trial" and request.grammar:
                    request.grammar.role = "shared"
                    worker.detach(request)
                    self._may_place = True
        for handle, message in results.failed.items():
            if request := worker.requests.get(handle):
                if request.grammar and not request.tokens:
                    request.grammar.error = message
                self._fail(request, message)
        for handle in results.removed:
            if handle in worker.abandoned:
                self._memory.free(worker.abandoned.pop(handle))
        if not worker.pending:
            worker.busy_ticks = 0

    def _on_death(self, worker: WorkerProcess) -> None:
        """Blames the request that the worker was working on, and rebuilds the others elsewhere."""
        requests, culprit = list(worker.requests.values()), worker.requests.get(worker.current_handle)
        self._workers.remove(worker)
        self._may_place = True
        code = worker.reap()
        for request in requests:
            request.worker = None
            if request.due_since is not None:
                self._wait(request)
        if code is None or worker.killed_for == "idleness":
            return
        if not worker.killed_for and code not in (sandbox.TIME_LIMIT_EXIT, sandbox.MEMORY_LIMIT_EXIT):
            logger.warning("A %s grammar worker %s", worker.role, sandbox.describe_exit(code))
        if worker.role != "dedicated":
            if culprit and culprit.grammar:
                culprit.grammar.role = "dedicated"
        elif worker.killed_for == "memory":
            for request in requests:
                self._fail(request, _TOO_LARGE_TOGETHER)
        elif culprit and culprit.grammar:
            message = _failure_message(code)
            if not (worker.has_answered or culprit.tokens or code == sandbox.KILLED_EXIT):
                culprit.grammar.error = message
            for request in requests if code == sandbox.MEMORY_LIMIT_EXIT else [culprit]:
                self._fail(request, message)

    def _wait(self, request: Request) -> None:
        self._waiting[request.handle] = request
        self._may_place = True

    def _fail(self, request: Request, message: str) -> None:
        self._results.failed[request.handle] = message
        self._remove(request)

    def _remove(self, request: Request) -> None:
        del self._requests[request.handle]
        self._waiting.pop(request.handle, None)
        self._may_place = True
        if not (worker := request.worker):
            self._memory.free(request.offset)
            return
        worker.detach(request)
        worker.abandoned[request.handle] = request.offset
        # Other workers finish within their short timer. A dedicated one could go on for seconds.
        if worker.role == "dedicated" and not worker.requests and request.due_since is not None:
            worker.kill("idleness")

    # Placement

    def _place_waiting(self) -> None:
        """Adapters take turns, so that one with many new grammars does not hold up the others."""
        self._may_place = False
        found: dict[tuple[str | None, int], tuple[VocabularyKey, TokenizerProcess] | None] = {}

        def in_use() -> set[TokenizerProcess]:
            return {worker.server for worker in self._workers if worker.requests}

        blocked: set[Grammar] = set()
        for request in sorted(self._waiting.values(), key=lambda r: self._last_turn.get(r.adapter_folder, 0)):
            source = request.adapter_folder, request.vocab_size
            try:
                if source not in found:
                    found[source] = self._servers.find(request.adapter_folder, request.vocab_size, in_use)
            except TokenizerError as error:
                self._fail(request, str(error))
                continue
            if not (vocabulary := found[source]):
                continue
            key, server = vocabulary
            grammar = request.grammar = request.grammar or self._grammar(key, request.text)
            request.text = grammar.text  # Equal texts share one string.
            if grammar.error:
                self._fail(request, grammar.error)
            elif grammar not in blocked and (worker := self._choose_worker(server, grammar)):
                del self._waiting[request.handle]
                if worker.role != "shared":
                    self._last_turn[request.adapter_folder] = time.monotonic()
                worker.start(request, grammar)
            else:
                blocked.add(grammar)
        self._servers.forget_errors()
        if not self._waiting:
            self._last_turn.clear()

    def _grammar(self, vocabulary: VocabularyKey, text: str) -> Grammar:
        grammars = self._grammars
        known = grammars.pop((vocabulary, text), None)
        grammar = known or Grammar(next(self._grammar_ids), text)
        while not known and (
            len(grammars) >= limits.CACHED_GRAMMARS
            or sum(len(each.text) for each in grammars.values()) > limits.CACHED_GRAMMAR_CHARACTERS
        ):
            del grammars[next(iter(grammars))]
        grammars[vocabulary, grammar.text] = grammar
        return grammar

    def _choose_worker(self, server: TokenizerProcess, grammar: Grammar) -> WorkerProcess | None:
        """Returns None if the request must wait."""
        alive = [worker for worker in self._workers if worker.role == grammar.role and not worker.killed_for]
        candidates = [worker for worker in alive if worker.server is server]
        if grammar.role == "trial":
            if candidates:
                return None if candidates[0].requests else candidates[0]
        elif grammar.role == "shared":
            least = min(candidates, key=lambda worker: len(worker.requests), default=None)
            enough = len(candidates) >= self._max_shared_workers
            if least and (enough or len(least.requests) < limits.REQUESTS_PER_SHARED_WORKER):
                return least
        elif own := next((worker for worker in candidates if grammar in worker.grammars), None):
            return own
        elif len(alive) >= limits.DEDICATED_WORKERS:
            if not (idle := next((worker for worker in alive if not worker.requests), None)):
                return None
            idle.kill("idleness")
        return self._start_worker(server, grammar.role)

    def _start_worker(self, server: TokenizerProcess, role: Role) -> WorkerProcess:
        self._workers.append(worker := WorkerProcess(server, role, self._memory))
        return worker

    # Limits that the kernel cannot enforce for one process, checked at each tick

    def _enforce_deadlines(self, now: float) -> None:
        oldest = now - limits.WAIT_SECONDS
        for request in [r for r in self._requests.values() if r.due_since and r.due_since < oldest]:
            self._fail(request, _TOO_LATE)
        if not self._requests:
            for process in self._servers.processes:
                if not process.ready:
                    self._servers.drop(process)

    def _enforce_memory_budget(self) -> None:
        """Kills idle workers first, and then the largest."""
        workers = [worker for worker in self._workers if not worker.killed_for]
        processes = self._servers.processes
        for worker in workers:
            worker.measure()
        for process in processes:
            if not process.ready:
                process.measure()
        used = sum(each.memory_bytes for each in workers) + sum(each.memory_bytes for each in processes)
        excess = used + self._memory.used_bytes + _OWN_MEMORY_BYTES - limits.HOST_MEMORY_BYTES
        if excess <= 0:
            return
        loading = max((each for each in processes if not each.ready), key=_memory_of, default=None)
        for worker in sorted(workers, key=lambda worker: (bool(worker.requests), -worker.memory_bytes)):
            if worker.requests and loading and loading.memory_bytes > worker.memory_bytes:
                break
            worker.kill("memory" if worker.requests else "idleness")
            if (excess := excess - worker.memory_bytes) <= 0:
                return
        if loading:
            loading.abort()

    def _share_cpu(self) -> None:
        """Pauses dedicated workers beyond the cores set aside for them. The least served run first."""
        slow = []
        for worker in self._workers:
            if worker.role != "dedicated" or worker.killed_for:
                continue
            if worker.has_answered and worker.busy_ticks and worker.current_handle in worker.abandoned:
                worker.kill("idleness")
            elif worker.pending:
                slow.append(worker)
            else:
                worker.set_paused(False)
        slow.sort(key=lambda worker: worker.busy_ticks)
        for place, worker in enumerate(slow):
            paused = place >= self._cores_for_slow_work and worker.busy_ticks > 0
            worker.set_paused(paused)
            worker.busy_ticks += not paused


def _memory_of(process: TokenizerProcess) -> int:
    return process.memory_bytes


def _failure_message(exit_code: int) -> str:
    if exit_code == sandbox.TIME_LIMIT_EXIT:
        return _TOO_SLOW
    if exit_code == sandbox.MEMORY_LIMIT_EXIT:
        return _TOO_LARGE
    message = f"the grammar cannot be enforced: its worker process {sandbox.describe_exit(exit_code)}"
    if exit_code == sandbox.SEGFAULT_EXIT:
        message += ". A very long chain of $refs or very deep nesting can exceed the limit of its stack"
    return message


if __name__ == "__main__":
    logs.configure()
    sandbox.make_expendable()
    with contextlib.suppress(ChannelClosedError):
        Supervisor(msgspec.json.decode(sys.argv[1], type=Settings)).run()
