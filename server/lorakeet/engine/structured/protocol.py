"""Messages between the engine, the supervisor and the workers.

A `handle` names one request for its lifetime and is never reused, so a late message cannot be mistaken for
news of another request.
"""

from msgspec import Struct

SHARED_MEMORY_BYTES = 1 << 32
"""Address space for bitmasks. Only the pages that are written take memory."""


def bitmask_bytes(vocab_size: int) -> int:
    return 4 * -(-vocab_size // 32)


class Settings(Struct):
    """The supervisor's command-line argument, as JSON."""

    model_folder: str
    eos_token_id: int | None
    threads: int
    socket_fd: int
    memory_fd: int


class Message(Struct, tag=True, array_like=True):
    pass


class Add(Message):
    """From the engine to the supervisor."""

    handle: int
    grammar: str | None
    """None repeats the previous `Add`'s grammar, as the choices of one request do."""
    adapter_folder: str | None
    vocab_size: int
    stop_token_ids: tuple[int, ...]


class Advance(Message):
    """From the engine to the supervisor, and from there to workers."""

    tokens: dict[int, int]
    """The new token, by handle."""


class Remove(Message):
    """From the engine to the supervisor, and from there to a worker."""

    handle: int


class Define(Message):
    """Gives a worker a grammar's text. It is compiled when a request first needs it."""

    grammar_id: int
    text: str


class Forget(Message):
    """Drops a grammar from a worker's cache. Requests that follow it are not affected."""

    grammar_id: int


class Start(Message):
    """Has a worker replay a request's tokens, if there are any, and compute its next bitmask."""

    handle: int
    grammar_id: int
    tokens: list[int]
    stop_token_ids: tuple[int, ...]
    vocab_size: int
    offset: int
    """Of the request's bitmask in shared memory."""


class Results(Struct, array_like=True):
    """From a worker to the supervisor, and from there to the engine."""

    ready: list[int] = []
    failed: dict[int, str] = {}
    removed: list[int] = []
    """From workers only: these requests' bitmasks will not be written again."""
    offsets: dict[int, int] = {}
    """To the engine only: where the bitmasks of new requests are."""

    def __bool__(self) -> bool:
        return bool(self.ready or self.failed or self.removed or self.offsets)


EngineCommand = Add | Advance | Remove
WorkerCommand = Define | Forget | Start | Advance | Remove
