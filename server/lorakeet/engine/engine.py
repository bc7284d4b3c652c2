"""The engine: commands in, events out, one step at a time."""

import math
import random
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from hashlib import blake2b
from pathlib import Path

import msgspec
import torch

from lorakeet.engine import messages
from lorakeet.engine.adapter_cache import AdapterCache
from lorakeet.engine.block_manager import BlockManager
from lorakeet.engine.budget import plan
from lorakeet.engine.config import EngineConfig, EngineInfo
from lorakeet.engine.executor import Executor
from lorakeet.engine.grammar import Grammar, Grammars
from lorakeet.engine.messages import Command, Event, Failed, Generate, SchedulerStats
from lorakeet.engine.sampler import Sampler
from lorakeet.engine.scheduler import Scheduler
from lorakeet.engine.sequence import Sequence
from lorakeet.engine.step_loop import StepLoop
from lorakeet.engine.tracing import Trace
from lorakeet.kernels.batch import BLOCK_SIZE

_IDLE_SECONDS = 0.001
"""How long a step with nothing to compute waits for a load, before the caller can send more."""


class Engine:
    """Not thread-safe: one thread sends and steps."""

    @torch.no_grad()
    def __init__(self, config: EngineConfig) -> None:
        layout, budget = plan(config)
        self._grammars = Grammars(Path(config.model), layout.spec.vocab_size, layout.spec.config.eos_token_id)
        self.ranks = Executor(config, layout, budget)
        self._events: list[Event] = []
        self._adapters = AdapterCache(
            self.ranks,
            budget.adapter_host_bytes,
            budget.adapter_device_bytes,
            layout.tp_size,
            layout.spec.vocab_size,
            self._emit,
        )
        pages = BlockManager(budget.pages, config.prefix_cache)
        self._scheduler = Scheduler(
            pages, budget.max_num_seqs, budget.max_tokens, layout.spec.rotaries[0].long_rope_threshold
        )
        self.step_loop = StepLoop(self.ranks, self._emit, self._end)
        self._sequences: dict[int, Sequence] = {}
        self._compiling: dict[Future[Grammar], Sequence] = {}
        self._trace: Trace | None = None
        self._gauges: SchedulerStats | None = None
        self._changed = True
        device = self.ranks.first.device
        self.info = EngineInfo(
            backend=self.ranks.first.backend.name,
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            dtype=str(budget.dtype).removeprefix("torch."),
            memory_bytes=budget.memory_bytes,
            weight_bytes=budget.weight_bytes,
            kv_cache_bytes=budget.pages * budget.page_bytes,
            adapter_device_bytes=budget.adapter_device_bytes * layout.tp_size,
            adapter_host_bytes=budget.adapter_host_bytes * layout.tp_size,
            block_size=BLOCK_SIZE,
            num_blocks=budget.pages,
            max_model_len=budget.max_model_len,
            vocab_size=layout.spec.vocab_size,
            threads=torch.get_num_threads(),
        )
        if device.type == "cuda":
            Sampler(self.ranks.first.backend).warm_up(self.ranks.logits([0]))

    @property
    def busy(self) -> bool:
        return bool(self._changed or self._sequences or self.step_loop.busy or self._adapters.busy)

    def send(self, command: Command) -> None:
        self._changed = True
        match command:
            case Generate():
                self._generate(command)
            case messages.Abort(request) if request in self._sequences:
                self._end(self._sequences[request])
            case messages.Abort(request) if self._trace and self._trace.id == request:
                self._trace.cancel()
                self._trace = None
            case messages.Load(request, adapter):
                self._adapters.load(request, adapter)
            case messages.Drop(revision):
                self._adapters.drop(revision)
            case messages.KeepWarm(revisions):
                self._adapters.warm = frozenset(revisions)
            case messages.SetThreads(threads):
                self.ranks.set_threads(threads)
            case messages.Profile() if self._trace:
                self._emit(Failed(command.id, "request", "a trace is being taken already"))
            case messages.Profile():
                self._trace = Trace(command)

    @torch.no_grad()
    def step(self) -> list[Event]:
        self.step_loop.sample()
        self._admit()
        chunks = self._scheduler.schedule()
        if chunks or self.step_loop.busy:
            self.step_loop.run(chunks)
        elif tasks := [*self._adapters.tasks, *self._compiling]:
            wait(tasks, _IDLE_SECONDS, FIRST_COMPLETED)
        if self._trace and chunks:
            self._trace.steps_left -= 1
            if self._trace.steps_left <= 0:
                self._emit(self._trace.finish())
                self._trace = None
        self._report()
        events, self._events, self._changed = self._events, [], False
        return events

    def close(self) -> None:
        self._grammars.close()
        self.ranks.close()

    def _emit(self, event: Event) -> None:
        self._events.append(event)

    def _generate(self, command: Generate) -> None:
        if problem := _problem(command, self.info):
            self._emit(Failed(command.id, "request", problem))
            return
        sampling, prompt = command.sampling, command.prompt
        scope = [command.adapter and command.adapter.revision, command.cache_salt]
        sequence = self._sequences[command.id] = Sequence(
            id=command.id,
            tokens=list(prompt),
            prompt_length=len(prompt),
            max_length=min(len(prompt) + sampling.max_tokens, self.info.max_model_len),
            sampling=sampling,
            seed=random.getrandbits(63) if sampling.seed is None else sampling.seed,
            arrived=time.perf_counter(),
            scope=blake2b(msgspec.msgpack.encode(scope), digest_size=16).digest(),
        )
        if command.adapter:
            sequence.adapter = self._adapters.request(sequence.id, command.adapter)
        else:
            self._prepare(sequence)

    def _prepare(self, sequence: Sequence) -> None:
        """What needs its vocabulary, which is known once its adapter is."""
        sampling, size = sequence.sampling, self._adapters.vocab_size(sequence.adapter)
        tokens = [min(sequence.tokens), max(sequence.tokens), *sampling.logit_bias, *sampling.stop_token_ids]
        if outside := [token for token in tokens if not 0 <= token < size]:
            self._refuse(sequence, f"token {outside[0]} is outside the vocabulary of {size:,}")
        elif sampling.grammar is None:
            self._scheduler.add(sequence)
        else:
            folder = sequence.adapter.folder if sequence.adapter else None
            self._compiling[
                self._grammars.compile(sampling.grammar, folder, size, sampling.stop_token_ids)
            ] = sequence

    def _admit(self) -> None:
        """Hands the scheduler the sequences whose adapter and grammar are ready."""
        ready, refused = self._adapters.advance()
        for request in ready:
            self._prepare(self._sequences[request])
        for request in refused:
            self._end(self._sequences[request])
        for task in [task for task in self._compiling if task.done()]:
            sequence = self._compiling.pop(task)
            if sequence.ended:
                continue
            if error := task.exception():
                self._refuse(sequence, str(error))
            else:
                sequence.grammar = task.result()
                self._scheduler.add(sequence)

    def _refuse(self, sequence: Sequence, problem: str) -> None:
        self._emit(Failed(sequence.id, "request", problem))
        self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        sequence.ended, sequence.grammar = True, None
        del self._sequences[sequence.id]
        self._scheduler.remove(sequence)
        self._adapters.release(sequence.id)

    def _report(self) -> None:
        running, pages = self._scheduler.running, self._scheduler.pages
        active = {sequence.adapter for sequence in running}
        gauges = SchedulerStats(
            running=len(running),
            waiting=len(self._sequences) - len(running),
            kv_usage=1 - pages.free / pages.count,
            running_adapters=sorted(slot.revision for slot in active if slot),
            waiting_adapters=sorted(slot.revision for slot in self._adapters.wanted - active),
            preemptions=self._scheduler.preemptions,
            threads=torch.get_num_threads(),
        )
        if gauges != self._gauges:
            self._gauges = gauges
            self._emit(gauges)


def _problem(command: Generate, info: EngineInfo) -> str | None:
    """What would harm the batch, or the engine, if it got in."""
    prompt, sampling = command.prompt, command.sampling
    if not prompt:
        return "the prompt is empty"
    if len(prompt) >= info.max_model_len:
        return (
            f"the prompt has {len(prompt):,} tokens, which leaves no room for an answer "
            f"in a context of {info.max_model_len:,}"
        )
    numbers = [value for value in msgspec.structs.astuple(sampling) if isinstance(value, float)]
    if not all(map(math.isfinite, [*numbers, *sampling.logit_bias.values()])):
        return "a sampling parameter is not a finite number"
    if (
        min(sampling.max_tokens - 1, sampling.top_k, sampling.logprobs or 0, sampling.prompt_logprobs or 0)
        < 0
    ):
        return "max_tokens must be at least 1, and top_k and logprobs at least 0"
    return None
