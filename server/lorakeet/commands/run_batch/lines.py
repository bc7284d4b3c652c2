"""Reads the lines of a batch file, and writes their results."""

import codecs
import io
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from lorakeet.common.errors import LorakeetError

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/classify")


class BatchRequest(Struct):
    custom_id: str | int
    url: str
    body: Raw
    method: str = "POST"


class BadLine(Struct):
    custom_id: Any
    message: str


class _Named(Struct):
    custom_id: str | int | None = None


class _Streams(Struct):
    stream: Any = False


def open_requests(file: Path) -> io.BufferedReader:
    try:
        stream = file.open("rb")
    except OSError as error:
        raise LorakeetError(f"--input-file: cannot read {file}: {error.strerror}") from None
    start = stream.peek(4096).removeprefix(codecs.BOM_UTF8).lstrip()
    if b"\0" in start[:4]:
        problem = "is not UTF-8 text; it may be UTF-16 or compressed. Save it as UTF-8"
    elif start.startswith(b"["):
        problem = "holds a JSON array. Write one request a line, as `jq -c '.[]'` does"
    elif start.partition(b"\n")[0].strip() == b"{":
        problem = "spreads a request over several lines. Write one request a line, as `jq -c .` does"
    else:
        return stream
    stream.close()
    raise LorakeetError(f"--input-file: {file} {problem}")


def read_lines(stream: io.BufferedReader, max_bytes: int) -> Iterator[tuple[int, bytes | None]]:
    """The numbered lines that are not blank. None stands for one that is longer than `max_bytes`."""
    for number, line in enumerate(iter(lambda: stream.readline(max_bytes + 1), b""), 1):
        if len(line) > max_bytes:
            while line and not line.endswith(b"\n"):
                line = stream.readline(max_bytes)
            yield number, None
        # Files that were joined have a byte order mark in the middle.
        elif line := line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, line


def parse_line(number: int, line: bytes | None) -> BatchRequest | BadLine:
    if line is None:
        return BadLine(None, f"line {number} is longer than --max-body-size")
    custom_id = None
    try:
        custom_id = msgspec.json.decode(line, type=_Named).custom_id
        request = msgspec.json.decode(line, type=BatchRequest)
        if request.method.upper() != "POST" or request.url not in ROUTES:
            raise ValueError(f"method must be POST, and url one of {', '.join(ROUTES)}")
        if bytes(request.body)[:1] != b"{":
            raise ValueError("body must be a JSON object")
        if msgspec.json.decode(request.body, type=_Streams).stream:
            raise ValueError("a batch cannot be streamed. Leave out `stream`")
    except (ValueError, RecursionError) as error:
        return BadLine(custom_id, f"line {number}: {error}")
    return request


def error_line(bad: BadLine) -> bytes:
    return _result(bad.custom_id, None, {"code": "invalid_request", "message": bad.message})


def response_line(request: BatchRequest, status: int, request_id: str, body: bytes) -> bytes:
    error = None
    if status != 200:
        problem = msgspec.json.decode(body)["error"]
        error = {"code": str(problem.get("code") or problem["type"]), "message": problem["message"]}
    response = {"status_code": status, "request_id": request_id, "body": Raw(body)}
    return _result(request.custom_id, response, error)


def _result(custom_id: object, response: object, error: object) -> bytes:
    fields = {
        "id": f"batch_req_{uuid.uuid4().hex}",
        "custom_id": custom_id,
        "response": response,
        "error": error,
    }
    return msgspec.json.encode(fields) + b"\n"
