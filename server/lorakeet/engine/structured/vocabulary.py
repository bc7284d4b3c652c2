"""The processes that read tokenizer files.

Indexing a vocabulary takes about a second and tens of megabytes. So a fork server does it once, and workers
forked from it share the index and start in milliseconds. Adapters share the base model's fork server unless
their added tokens differ.
"""

import contextlib
import functools
import gc
import hashlib
import mmap
import os
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
from llguidance import LLTokenizer

from lorakeet.engine.structured import limits
from lorakeet.engine.structured.worker import Worker
from lorakeet.workers import sandbox

PACKET_BYTES = 4096
"""These processes talk to the supervisor over SOCK_SEQPACKET sockets, one msgpack value in each packet."""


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


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists()


def identify(sock: socket.socket, folder: Path) -> None:
    """Reports a fingerprint that is equal for tokenizers with the same added tokens."""
    with _limited(sock):
        added = msgspec.json.encode(_added_tokens(_tokenizer_json(folder)))
        sock.send(msgspec.msgpack.encode(Outcome(fingerprint=hashlib.sha256(added).hexdigest())))


def serve(
    sock: socket.socket, folder: Path, vocab_size: int, eos_token_id: int | None, memory: mmap.mmap
) -> None:
    """Indexes the vocabulary, then forks and reaps workers until the supervisor closes the socket."""
    with _limited(sock):
        tokenizer = _index(folder, vocab_size, eos_token_id)
    sandbox.release_free_memory()
    gc.freeze()  # A collection in a worker would otherwise copy every page that holds an object.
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


def _index(folder: Path, vocab_size: int, eos_token_id: int | None) -> LLTokenizer:
    text = _tokenizer_json(folder)
    # A tokenizer may know more tokens than its model, or fewer.
    size = max([vocab_size, *(token.id + 1 for token in _added_tokens(text))])
    return LLTokenizer(text, n_vocab=size, eos_token=eos_token_id)


def _added_tokens(tokenizer_json: str) -> list[_AddedToken]:
    return msgspec.json.decode(tokenizer_json, type=_TokenizerFile).added_tokens


def _tokenizer_json(folder: Path) -> str:
    if (file := folder / "tokenizer.json").exists():
        # llguidance takes text that does not start with a brace for the name of a file.
        return file.read_text("utf-8-sig").lstrip()
    # Older formats need transformers, which would import torch if it could.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer

    return str(AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer.to_str())
