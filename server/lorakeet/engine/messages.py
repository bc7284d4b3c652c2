"""All that goes into an engine (commands) and comes out of it (events).

They are msgspec structs so that they cross a process boundary cheaply. Importing this loads no torch.
The caller chooses each `id`; generations, loads and profiles share one space of ids.
"""

from typing import Literal

from msgspec import Struct

Tier = Literal["device", "host"]

MAX_LOGPROBS = 20
"""The default of --max-logprobs."""
MIN_TEMPERATURE = 1e-5
"""Below this, sampling is greedy: it would pick the largest logit anyway, and the division overflows."""


class Message(Struct, tag=True, array_like=True, gc=False):
    pass


class AdapterRef(Struct, frozen=True, array_like=True):
    """An adapter by content. The folder must stay until the command that names it has ended."""

    revision: str
    folder: str


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    max_tokens: int = 16
    min_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    min_p: float = 0.0
    seed: int | None = None
    """A signed 64-bit integer. With one, the sampled tokens do not depend on the rest of the batch."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: tuple[int, ...] = ()
    """These include the end-of-text tokens: the engine knows no others."""
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    """Runs of tokens that the answer must not hold: the last of each is banned after the others."""
    logprobs: int | None = None
    """How many alternatives to report for each new token, up to `EngineInfo.max_logprobs`."""
    prompt_logprobs: int | None = None
    grammar: str | None = None
    """An llguidance grammar, over the tokenizer in the adapter's folder, or else in the model's."""
    classify: bool = False
    """Run the adapter's classification head on the prompt, in place of generating. Answered by `Scores`."""


class Generate(Message):
    """Answered by `Started` and then `Token`s, or at any point by `Failed`. `max_tokens` is at least 1."""

    id: int
    prompt: list[int]
    sampling: SamplingParams
    adapter: AdapterRef | None = None
    cache_salt: str | None = None
    flow: str = ""
    """Whose share of the engine this request uses: an adapter's name, or "" for the base model."""
    weight: float = 1.0
    """Busy flows are served tokens in proportion to their weights."""
    priority: int = 0
    """Within a flow, lower values are served first, as in vLLM."""
    tenant: str = ""
    """Whose share of adapter memory its adapter counts against."""


class Abort(Message):
    """Ends a generation, or a trace, with no further event. An unknown id is ignored."""

    id: int


class Load(Message):
    """Checks an adapter and brings it into memory. Answered by `Loaded` or `Failed`.

    A `Generate` loads its adapter by itself; this is for checking and for warming.
    """

    id: int
    adapter: AdapterRef
    tenant: str = ""


class Drop(Message):
    """Frees an adapter's memory once its last generation has ended. An unknown revision is ignored."""

    revision: str


class KeepWarm(Message):
    """Replaces the set of revisions that are evicted last. It loads nothing."""

    revisions: list[str]


class SetThreads(Message):
    threads: int


class Fit(Message):
    """Checks an adapter's shapes against another base, loading nothing. Answered by `Loaded` or `Failed`."""

    id: int
    folder: str
    model: str
    """A folder with that base's config."""
    model_version: int
    """Changes when the config must be read again."""
    model_name: str


class Profile(Message):
    """Writes a Chrome trace of the next steps to a file. Answered by `Profiled` or `Failed`."""

    id: int
    steps: int
    path: str


Command = Generate | Abort | Load | Fit | Drop | KeepWarm | SetThreads | Profile


class Logprobs(Struct, frozen=True, array_like=True):
    """Of the model's own distribution, unless `EngineConfig.logprobs_mode` says otherwise."""

    chosen: float
    top: list[tuple[int, float]]
    rank: int = 0
    """For a prompt's token: its place in the whole vocabulary, where the likeliest is 1."""


class Started(Message):
    """Comes just before a generation's first token."""

    id: int
    queue_seconds: float
    cached_tokens: int
    prompt_logprobs: list[Logprobs] | None = None
    """For each prompt token after the first."""


class Token(Message):
    id: int
    token: int
    finish: Literal["stop", "length"] | None = None
    """With "stop", the token is the stop token itself."""
    logprobs: Logprobs | None = None


class Scores(Message):
    """Follows `Started`, and ends a classification: the head's raw output for each label."""

    id: int
    scores: list[float]


class Failed(Message):
    id: int
    cause: Literal["request", "adapter", "model", "engine"]
    message: str


class AdapterInfo(Struct, frozen=True):
    rank: int
    """The largest of its modules."""
    size_bytes: int
    """In the memory of all ranks together."""
    vocab_size: int
    """The base's, unless it adds tokens."""
    warnings: tuple[str, ...] = ()
    num_labels: int = 0
    """The outputs of its classification head. 0 if it generates text."""


class Loaded(Message):
    id: int
    info: AdapterInfo


class Profiled(Message):
    id: int


class LoadStageDone(Message):
    """An adapter has passed one stage of loading, for a `Load` or a `Generate`."""

    revision: str
    stage: Literal["pack", "upload"]
    seconds: float


class Residency(Message):
    """An adapter has entered a tier, or has left it (`size_bytes` is 0). On a CPU both tiers are used too."""

    revision: str
    tier: Tier
    size_bytes: int


class StepStats(Message):
    """A step has ended. It is a prefill step if it held any prompt token."""

    phase: Literal["prefill", "decode"]
    lora: bool
    seconds: float


class SchedulerStats(Message):
    """Sent whenever one of these has changed."""

    running: int
    waiting: int
    kv_usage: float
    waiting_adapters: list[str]
    """The revisions that requests need, and that are not on the device."""
    preemptions: int
    threads: int


Event = (
    Started
    | Token
    | Scores
    | Failed
    | Loaded
    | Profiled
    | LoadStageDone
    | Residency
    | StepStats
    | SchedulerStats
)
