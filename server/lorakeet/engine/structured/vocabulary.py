"""The processes that read tokenizer files.

Indexing a vocabulary takes about a second and tens of megabytes. So a fork server does it once, and workers
forked from it share the index and start in milliseconds. Adapters share the base model's fork server unless
their tokens differ.
"""

import contextlib
import functools
import hashlib
import mmap
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
from llguidance import LLTokenizer

from lorakeet.engine.structured import limits
from lorakeet.engine.structured.tokenizer_json import for_llguidance
from lorakeet.engine.structured.worker import Worker
from lorakeet.workers import sandbox

PACKET_BYTES = 4096
"""These processes talk to the supervisor over SOCK_SEQPACKET sockets, one msgpack value in each packet."""

_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "tekken.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_SETTINGS_FILES = ("config.json", "tokenizer_config.json")


class Outcome(msgspec.Struct):
    """The first packet from `identify` or `serve`."""

    fingerprint: str = ""
    error: str | None = None


class ForkWorker(msgspec.Struct, tag=True):
    """Comes with the worker's socket. The answer is its pid."""

    marker_offset: int
    dedicated: bool


class ReapWorker(msgspec.Struct, tag=True):
    """The answer is its exit code."""

    pid: int


class _AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _TokenizerFile(msgspec.Struct):
    model: _Model
    added_tokens: list[_AddedToken] = []


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARY_FILES)


def identify(sock: socket.socket, folder: Path, model_folder: Path) -> None:
    """Reports a fingerprint that is equal for tokenizers with the same tokens, however they were saved."""
    with _limited(sock):
        tokens = msgspec.json.decode(_tokenizer_json(folder, model_folder), type=_TokenizerFile)
        fingerprint = hashlib.sha256(msgspec.json.encode(tokens, order="deterministic")).hexdigest()
        sock.send(msgspec.msgpack.encode(Outcome(fingerprint=fingerprint)))


def serve(
    sock: socket.socket,
    *,
    folder: Path,
    model_folder: Path,
    vocab_size: int,
    eos_token_id: int | None,
    memory: mmap.mmap,
) -> None:
    """Indexes the vocabulary, then forks and reaps workers until the supervisor closes the socket."""
    with _limited(sock):
        tokenizer = _index(_tokenizer_json(folder, model_folder), vocab_size, eos_token_id)
    sandbox.prepare_heap_for_workers()
    sock.send(msgspec.msgpack.encode(Outcome()))
    workers = set()
    while True:
        packet, fds, _, _ = socket.recv_fds(sock, PACKET_BYTES, 1)
        if not packet:
            break
        command = msgspec.msgpack.decode(packet, type=ForkWorker | ReapWorker)
        if isinstance(command, ForkWorker):
            worker = Worker(tokenizer, memory, command.marker_offset, command.dedicated)
            with socket.socket(fileno=fds[0]) as theirs:
                answer = sandbox.fork(functools.partial(worker.run, theirs), keep_fds=fds)
            workers.add(answer)
        else:
            workers.remove(command.pid)
            answer = os.waitstatus_to_exitcode(os.waitpid(command.pid, 0)[1])
        sock.send(msgspec.msgpack.encode(answer))
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


@contextlib.contextmanager
def _limited(sock: socket.socket) -> Iterator[None]:
    """If the block fails, reports why and ends the process."""
    sandbox.silence_stderr()
    sandbox.limit_memory(limits.VOCABULARY_MEMORY_BYTES)
    sandbox.limit_cpu_time(limits.VOCABULARY_CPU_SECONDS)
    try:
        yield
    except MemoryError:
        raise
    except BaseException as error:  # A Rust panic is not an Exception.
        sock.send(msgspec.msgpack.encode(Outcome(error=str(error)[:500])))
        os._exit(0)
    sandbox.limit_cpu_time(0)


def _index(tokenizer_json: str, vocab_size: int, eos_token_id: int | None) -> LLTokenizer:
    # A tokenizer may know more tokens than its model, or fewer.
    tokens = msgspec.json.decode(tokenizer_json, type=_TokenizerFile)
    size = max([vocab_size, len(tokens.model.vocab), *(token.id + 1 for token in tokens.added_tokens)])
    del tokens
    return LLTokenizer(for_llguidance(tokenizer_json), n_vocab=size, eos_token=eos_token_id)


def _tokenizer_json(folder: Path, model_folder: Path) -> str:
    """Tokens that only tokenizer_config.json adds are left out, so no grammar's text is written with them."""
    if (file := folder / "tokenizer.json").exists():
        return file.read_text("utf-8-sig")
    # Other formats need transformers, which would import torch if it could.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as merged:
        # These formats do not say which class reads them. The base model's settings do.
        files = {name: model_folder / name for name in _SETTINGS_FILES} | {
            f.name: f for f in folder.iterdir()
        }
        for name, path in files.items():
            Path(merged, name).symlink_to(path.absolute())
        tokenizer = AutoTokenizer.from_pretrained(merged, trust_remote_code=False, local_files_only=True)
    return str(tokenizer.backend_tokenizer.to_str())
