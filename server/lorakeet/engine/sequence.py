"""One generation in progress. Importing this loads no torch."""

from array import array
from dataclasses import dataclass, field
from enum import Enum, auto

from lorakeet.engine.adapter_cache import CachedAdapter
from lorakeet.engine.messages import Logprobs, SamplingParams
from lorakeet.kernels.batch import NO_SLOT


class SequenceStatus(Enum):
    WAITING_FOR_ADAPTER = auto()
    """Its adapter's files are being checked."""
    WAITING_FOR_GRAMMAR = auto()
    """Its grammar is being compiled."""
    WAITING = auto()
    """It is in the scheduler's queue."""
    RUNNING = auto()
    """It holds blocks of the KV cache, and its adapter is on the device."""
    PAUSED = auto()
    """As RUNNING, but it is left out of steps until its grammar's next bitmask is ready."""
    PREEMPTED = auto()
    """It has lost its blocks and is back in the queue. Its tokens will be computed again."""
    FINISHED = auto()


@dataclass(slots=True)
class BlockTable:
    """One sequence's blocks in one cache group."""

    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    first: int = 0
    """The index, in the sequence, of `blocks[0]`. Earlier blocks have left the sliding window."""

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


@dataclass(slots=True, kw_only=True)
class RecurrentState:
    """One running sequence's slots: see `state_manager`."""

    latest: int
    """The slot that its next chunk reads: its own, a snapshot, or NO_SLOT at the start of the prompt."""
    target: int
    """Its own slot."""
    num_tokens: int
    """The tokens in its state. After a pause, that is one more than count as computed."""
    planned: list[int] = field(default_factory=list)
    """The lengths, in blocks, at which it has yet to take snapshots."""
    answer_snapshot: bytes | None = None

    source: int = NO_SLOT
    repeats: bool = False
    snapshots: list[tuple[int, int]] = field(default_factory=list)
    """These three describe its last scheduled chunk, as `StateSlots` does."""


@dataclass(eq=False, slots=True, kw_only=True)
class Sequence:
    id: int
    token_ids: list[int]
    """The prompt, and then the generated tokens that the host has read."""
    num_prompt_tokens: int
    max_len: int
    sampling: SamplingParams
    seed: int = 0
    arrival_time: float = 0.0
    flow: str = ""
    weight: float = 1.0
    priority: int = 0
    cache_scope: bytes = b""
    """Only sequences with the same scope share cached prefixes. It covers the adapter and `cache_salt`."""
    adapter: CachedAdapter | None = None
    status: SequenceStatus = SequenceStatus.WAITING

    block_tables: list[BlockTable] = field(default_factory=list)
    """One for each cache group while it is running, and otherwise none."""
    num_covered_tokens: int = 0
    """Until it is longer than this, its block tables need no change."""
    state: RecurrentState | None = None
    """While it is running, if the model has recurrent layers."""
    block_hashes: list[bytes] = field(default_factory=list)
    """For each full block that has been hashed so far, the hash of all tokens up to its end."""
    num_registered_blocks: int = 0
    """The blocks that have been offered to the prefix cache."""
    num_computed_tokens: int = 0
    """Tokens whose keys and values are in the cache, or will be once the scheduled steps have run."""
    pending_token_index: int | None = None
    """If its last token has been sampled but not yet read by the host: its index in that step's output."""
    rope_offset: int = 0
    """Nonzero once it uses LongRoPE's long frequencies."""
    last_turn: int = 0
    """The last step in which it decoded while its flow's sequences took turns."""

    first_scheduled_time: float | None = None
    num_cached_tokens: int = 0
    """The prefix cache's hit when it was first scheduled."""
    prompt_logprobs: list[Logprobs] = field(default_factory=list)

    @property
    def num_tokens(self) -> int:
        """With the pending token."""
        return len(self.token_ids) + (self.pending_token_index is not None)

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def num_uncomputed_tokens(self) -> int:
        return self.num_tokens - self.num_computed_tokens
