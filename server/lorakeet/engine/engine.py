"""The engine: takes commands, runs one step at a time, and returns events."""

import itertools
import math
import random
import time
from concurrent.futures import FIRST_COMPLETED, wait
from hashlib import blake2b
from pathlib import Path

import msgspec
import torch

from lorakeet.engine import messages
from lorakeet.engine.adapter_cache import AdapterCache
from lorakeet.engine.budget import Budget, plan
from lorakeet.engine.config import EngineConfig, EngineInfo
from lorakeet.engine.executor import Executor
from lorakeet.engine.fit import FitChecker
from lorakeet.engine.messages import Command, Event, Failed, Generate, SchedulerStats
from lorakeet.engine.model_runner import ModelRunner
from lorakeet.engine.output_processor import OutputProcessor
from lorakeet.engine.sampler import Sampler
from lorakeet.engine.scheduler import Scheduler
from lorakeet.engine.sequence import Sequence, SequenceStatus
from lorakeet.engine.step_loop import StepLoop
from lorakeet.engine.structured.manager import GrammarManager
from lorakeet.engine.structured_outputs import StructuredOutputs
from lorakeet.engine.tracing import Trace
from lorakeet.kernels.kv_cache import BLOCK_SIZE
from lorakeet.models.layout import Layout

_IDLE_SECONDS = 0.001
"""How long an idle step waits for an adapter or a grammar, before the engine takes commands again."""
_CPU_DECODES_PER_FLOW = 16
"""On a CPU a step's time grows with its sequences, so one flow's many would slow another's few."""
_NOT_A_CLASSIFIER = (
    "this model has no classification head. /classify takes an adapter that saved a `score` layer"
)
_NOT_A_GENERATOR = (
    "this adapter has a classification head, so it generates no text. Call it through /classify"
)


class Engine:
    """Not thread-safe: one thread sends and steps."""

    @torch.no_grad()
    def __init__(self, config: EngineConfig) -> None:
        layout, budget = plan(config)
        spec = layout.spec
        self.executor = Executor(config, layout, budget)
        self._events: list[Event] = []
        self._sequences: dict[int, Sequence] = {}
        self._adapters = AdapterCache(
            self.executor,
            self._emit,
            host_bytes=budget.adapter_host_bytes,
            device_bytes=budget.adapter_device_bytes,
            tp_size=layout.tp_size,
            vocab_size=spec.vocab_size,
        )
        self._scheduler = Scheduler(
            budget.block_manager(config.prefix_cache),
            self._adapters,
            max_num_seqs=budget.max_num_seqs,
            max_num_batched_tokens=budget.max_num_batched_tokens,
            long_rope_threshold=spec.rotaries[0].long_rope_threshold,
            decodes_per_flow=_CPU_DECODES_PER_FLOW if self.executor.runner.device.type == "cpu" else 0,
        )
        grammars = GrammarManager(
            Path(config.model), spec.vocab_size, spec.config.eos_token_id, torch.get_num_threads()
        )
        self._structured_outputs = StructuredOutputs(grammars, self._scheduler, self._reject)
        self._sampler = Sampler(
            self.executor.runner.backend, budget.max_num_seqs, spec.vocab_size, config.logprobs_mode
        )
        self._seeds = random.Random(config.seed)
        self.step_loop = StepLoop(
            scheduler=self._scheduler,
            executor=self.executor,
            sampler=self._sampler,
            structured_outputs=self._structured_outputs,
            output_processor=OutputProcessor(self._structured_outputs, self._emit, self._finish),
            emit=self._emit,
        )
        self._fits = FitChecker(budget.dtype)
        self._trace: Trace | None = None
        self._stats: SchedulerStats | None = None
        self._has_new_command = True
        self.info = _info(self.executor.runner, config, layout, budget)

    @property
    def busy(self) -> bool:
        loading = self._adapters.busy or self._fits.futures
        return bool(self._has_new_command or self._sequences or self.step_loop.busy or loading)

    def send(self, command: Command) -> None:
        self._has_new_command = True
        match command:
            case Generate():
                self._add_request(command)
            case messages.Abort(request_id) if request_id in self._sequences:
                self._finish(self._sequences[request_id])
            case messages.Abort(request_id) if self._trace and self._trace.id == request_id:
                self._trace.cancel()
                self._trace = None
            case messages.Load(command_id, adapter, tenant):
                self._adapters.load(command_id, adapter, tenant)
            case messages.Fit():
                self._fits.submit(command)
            case messages.Drop(revision):
                self._adapters.drop(revision)
            case messages.KeepWarm(revisions):
                self._adapters.keep_warm = frozenset(revisions)
            case messages.SetThreads(threads):
                self.executor.set_threads(threads)
            case messages.Profile() if self._trace:
                self._emit(Failed(command.id, "request", "a trace is being taken already"))
            case messages.Profile():
                self._trace = Trace(command)

    @torch.no_grad()
    def step(self) -> list[Event]:
        self._structured_outputs.poll()
        self.step_loop.sample()
        # After sampling: the threads that this starts compete for the GIL with all that follows.
        self._poll_loads()
        was_busy = self.step_loop.busy
        if self.step_loop.advance():
            self._count_traced_step()
        elif not was_busy:
            self._wait_for_work()
        self._report_stats()
        events, self._events, self._has_new_command = self._events, [], False
        return events

    def close(self) -> None:
        self._fits.close()
        self._structured_outputs.close()
        self.executor.close()

    def _emit(self, event: Event) -> None:
        self._events.append(event)

    def _poll_loads(self) -> None:
        self._events += self._fits.poll()
        inspected, failed = self._adapters.poll()
        for request_id in inspected:
            self._enqueue(self._sequences[request_id])
        for request_id in failed:
            self._finish(self._sequences[request_id])

    def _add_request(self, command: Generate) -> None:
        if problem := _validate(command, self.info):
            self._emit(Failed(command.id, "request", problem))
            return
        sampling, prompt = command.sampling, command.prompt
        revision = command.adapter.revision if command.adapter else ""
        sequence = self._sequences[command.id] = Sequence(
            id=command.id,
            token_ids=list(prompt),
            num_prompt_tokens=len(prompt),
            max_len=min(len(prompt) + sampling.max_tokens, self.info.max_model_len),
            sampling=sampling,
            seed=self._seeds.getrandbits(63) if sampling.seed is None else sampling.seed,
            arrival_time=time.perf_counter(),
            flow=command.flow or revision,
            weight=command.weight,
            priority=command.priority,
            cache_scope=blake2b(
                msgspec.msgpack.encode([revision, command.cache_salt]), digest_size=16
            ).digest(),
            status=SequenceStatus.WAITING_FOR_ADAPTER,
        )
        if command.adapter:
            sequence.adapter = self._adapters.add_request(sequence.id, command.adapter, command.tenant)
        else:
            self._enqueue(sequence)

    def _enqueue(self, sequence: Sequence) -> None:
        """Token ids can be checked only now, since an adapter may add tokens to the vocabulary."""
        sampling, vocab_size = sequence.sampling, self._adapters.vocab_size(sequence.adapter)
        token_ids = [
            min(sequence.token_ids),
            max(sequence.token_ids),
            *sampling.logit_bias,
            *sampling.stop_token_ids,
            *(sampling.allowed_token_ids or ()),
            *itertools.chain.from_iterable(sampling.bad_words),
        ]
        if outside := [token_id for token_id in token_ids if not 0 <= token_id < vocab_size]:
            self._reject(sequence, f"token {outside[0]} is outside the vocabulary of {vocab_size:,}")
        elif sampling.classify != bool(sequence.adapter and sequence.adapter.metadata.num_labels):
            self._reject(sequence, _NOT_A_CLASSIFIER if sampling.classify else _NOT_A_GENERATOR)
        elif sampling.grammar is None:
            self._scheduler.add(sequence)
        else:
            self._structured_outputs.add(sequence, sampling.grammar, vocab_size)

    def _reject(self, sequence: Sequence, problem: str) -> None:
        self._emit(Failed(sequence.id, "request", problem))
        self._finish(sequence)

    def _finish(self, sequence: Sequence) -> None:
        del self._sequences[sequence.id]
        self._scheduler.finish(sequence)
        self._structured_outputs.remove(sequence)
        self._sampler.release(sequence)
        self._adapters.remove_request(sequence.id)

    def _wait_for_work(self) -> None:
        if futures := [*self._adapters.futures, *self._fits.futures]:
            wait(futures, _IDLE_SECONDS, FIRST_COMPLETED)
        elif self._structured_outputs.busy:
            self._structured_outputs.poll(_IDLE_SECONDS)

    def _count_traced_step(self) -> None:
        if self._trace:
            self._trace.steps_left -= 1
            if self._trace.steps_left <= 0:
                self._emit(self._trace.finish())
                self._trace = None

    def _report_stats(self) -> None:
        running = self._scheduler.running
        stats = SchedulerStats(
            running=len(running),
            waiting=len(self._sequences) - len(running),
            kv_usage=self._scheduler.block_manager.usage,
            waiting_adapters=sorted(
                adapter.revision for adapter in self._adapters.requested if not adapter.on_device
            ),
            preemptions=self._scheduler.num_preemptions,
            threads=torch.get_num_threads(),
        )
        if stats != self._stats:
            self._stats = stats
            self._emit(stats)


def _info(runner: ModelRunner, config: EngineConfig, layout: Layout, budget: Budget) -> EngineInfo:
    return EngineInfo(
        backend=runner.backend.name,
        device=torch.cuda.get_device_name(runner.device) if runner.device.type == "cuda" else "cpu",
        dtype=str(budget.dtype).removeprefix("torch."),
        memory_bytes=budget.memory_bytes,
        weight_bytes=budget.weight_bytes,
        kv_cache_bytes=budget.cache_bytes,
        adapter_device_bytes=budget.adapter_device_bytes * layout.tp_size,
        adapter_host_bytes=budget.adapter_host_bytes * layout.tp_size,
        block_size=BLOCK_SIZE,
        num_blocks=max(budget.num_blocks.values()),
        max_model_len=budget.max_model_len,
        vocab_size=layout.spec.vocab_size,
        threads=torch.get_num_threads(),
        tp_size=layout.tp_size,
        max_logprobs=min(config.max_logprobs, layout.spec.vocab_size),
        logprobs_mode=config.logprobs_mode,
        pad_token_id=getattr(layout.spec.config, "pad_token_id", None),
    )


def _validate(command: Generate, info: EngineInfo) -> str | None:
    """Returns why the request must be refused, if it would harm the batch or the engine."""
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
    if sampling.allowed_token_ids == () or not all(sampling.bad_words):
        return "allowed_token_ids and each of bad_words must hold at least one token"
    if not 0 < command.weight < math.inf:
        return "a flow's weight must be a positive number"
    return None
