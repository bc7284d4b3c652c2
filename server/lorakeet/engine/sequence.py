"""A generation in progress."""

from array import array
from dataclasses import dataclass, field

from lorakeet.engine.adapter_cache import CachedAdapter
from lorakeet.engine.grammar import Grammar
from lorakeet.engine.messages import Logprobs, SamplingParams


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int]
    """The prompt, and then the new tokens that the host has seen."""
    prompt_length: int
    max_length: int
    sampling: SamplingParams
    seed: int
    arrived: float
    scope: bytes
    """Only sequences of one scope share cached prefixes. It stands for the adapter and the salt."""
    rope_offset: int = 0
    adapter: CachedAdapter | None = None
    grammar: Grammar | None = None
    block_table: "array[int]" = field(default_factory=lambda: array("i"))
    keys: list[bytes] = field(default_factory=list)
    """For each full page that the prefix cache has been told of, the digest of all tokens up to its end."""
    computed: int = 0
    """Tokens whose keys and values are in the cache, or will be once the steps under way have run."""
    drawing: int | None = None
    """Its place among the outputs of the step under way, whose token the host has not seen yet."""
    first_scheduled: float | None = None
    cached_tokens: int = 0
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    ended: bool = False

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.drawing is not None)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length
