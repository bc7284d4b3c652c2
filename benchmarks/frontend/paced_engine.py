"""An engine that computes nothing, and gives each running sequence a random token at a fixed pace.

It stands in for a GPU, so that the front end can be measured at a GPU's rate on a machine with none.
"""

import itertools
import json
import random
import time
from pathlib import Path

from lorakeet.engine import process
from lorakeet.engine.config import EngineConfig, EngineInfo
from lorakeet.engine.messages import (
    Abort,
    AdapterInfo,
    Command,
    Event,
    Generate,
    Load,
    Loaded,
    Residency,
    SchedulerStats,
    Started,
    StepStats,
    Token,
)

STEP_SECONDS = 0.014
PROMPT_TOKEN_SECONDS = 0.00002
"""What each token of a prompt adds to the step that starts it."""
_ADAPTER_BYTES = 84_000_000


class PacedEngine:
    def __init__(self, config: EngineConfig) -> None:
        vocabulary = json.loads((Path(config.model) / "config.json").read_text())["vocab_size"]
        self.info = EngineInfo(
            backend="paced",
            device="none",
            dtype="none",
            memory_bytes=0,
            weight_bytes=0,
            kv_cache_bytes=0,
            adapter_device_bytes=100 * _ADAPTER_BYTES,
            adapter_host_bytes=10_000 * _ADAPTER_BYTES,
            block_size=16,
            num_blocks=1,
            max_model_len=8192,
            vocab_size=vocabulary,
            threads=1,
        )
        self._batch = config.max_num_seqs
        self._generations: dict[int, Generate] = {}
        self._generated: dict[int, int] = {}
        self._events: list[Event] = []
        self._due = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._generations or self._events)

    def send(self, command: Command) -> None:
        if isinstance(command, Generate):
            if not self._generations:
                self._due = time.monotonic()
            self._generations[command.id] = command
        elif isinstance(command, Abort):
            self._generations.pop(command.id, None)
        elif isinstance(command, Load):
            self._events.append(Residency(command.adapter.revision, "host", _ADAPTER_BYTES))
            self._events.append(Loaded(command.id, AdapterInfo(16, _ADAPTER_BYTES, self.info.vocab_size)))

    def step(self) -> list[Event]:
        events, self._events = self._events, []
        running = list(itertools.islice(self._generations.values(), self._batch))
        if not running:
            return events
        for each, token in zip(
            running, random.choices(range(self.info.vocab_size), k=len(running)), strict=True
        ):
            generated = self._generated[each.id] = self._generated.get(each.id, 0) + 1
            if generated == 1:
                events.append(Started(each.id, 0.0, 0))
                self._due += PROMPT_TOKEN_SECONDS * len(each.prompt)
            events.append(Token(each.id, token, "length" if generated == each.sampling.max_tokens else None))
            if generated == each.sampling.max_tokens:
                del self._generations[each.id], self._generated[each.id]
        events.append(SchedulerStats(len(running), len(self._generations) - len(running), 0.5, [], 0, 1))
        events.append(StepStats("decode", any(each.adapter for each in running), STEP_SECONDS))
        self._due += STEP_SECONDS
        time.sleep(max(0.0, self._due - time.monotonic()))
        return events

    def close(self) -> None:
        pass


if __name__ == "__main__":
    process.run(PacedEngine, PacedEngine)
