"""Passes a batch's requests through the server's own routes, in this process, and keeps the engine full."""

import asyncio
import io
import logging
import time
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from tqdm import tqdm

from lorakeet.commands.run_batch import lines
from lorakeet.common.errors import LorakeetError

if TYPE_CHECKING:
    from fastapi import FastAPI

logger = logging.getLogger(__name__)

_MAX_UNWRITTEN = 65_536
_MAX_UNWRITTEN_BYTES = 256 << 20
"""Results are written in order, so these wait behind a long answer. No more requests start past either."""
_RETRY_SECONDS = 0.2
_LOG_SECONDS = 10.0


class Job:
    def __init__(
        self, requests: io.BufferedReader, output: Path, key: str, max_num_seqs: int, max_line_bytes: int
    ) -> None:
        self._requests, self._output, self._key, self._max_line_bytes = requests, output, key, max_line_bytes
        # A second batch waits in the engine, so that a free place is filled in the next step.
        self._max_running = 2 * max_num_seqs
        self._running = self._answered = self._unwritten_bytes = 0
        self._one_ended = asyncio.Event()
        self._unwritten: deque[asyncio.Task[bytes]] = deque()
        self._logged_at = time.monotonic()
        self.written = self.failed = 0
        self.is_complete = False

    async def run(self, app: "FastAPI") -> None:
        total = await asyncio.to_thread(self._count)
        try:
            with self._output.open("wb") as output, tqdm(total=total, unit=" requests", disable=None) as bar:
                for number, line in lines.read_lines(self._requests, self._max_line_bytes):
                    while not self._has_room():
                        await self._write_more(output, bar, total)
                    self._running += 1
                    self._unwritten.append(asyncio.create_task(self._answer(app, number, line)))
                while self._unwritten:
                    await self._write_more(output, bar, total)
        except OSError as error:
            raise LorakeetError(f"the batch stopped after {self.written:,} results: {error}") from None
        finally:
            for task in self._unwritten:
                task.cancel()
            await asyncio.gather(*self._unwritten, return_exceptions=True)
        self.is_complete = True

    def _count(self) -> int | None:
        if not self._requests.seekable():
            return None
        total = sum(1 for _ in lines.read_lines(self._requests, self._max_line_bytes))
        self._requests.seek(0)
        return total

    def _has_room(self) -> bool:
        return (
            self._running < self._max_running
            and len(self._unwritten) < _MAX_UNWRITTEN
            and self._unwritten_bytes < _MAX_UNWRITTEN_BYTES
        )

    async def _write_more(self, output: BinaryIO, bar: "tqdm[Any]", total: int | None) -> None:
        await self._one_ended.wait()
        self._one_ended.clear()
        while self._unwritten and self._unwritten[0].done():
            self._unwritten_bytes -= output.write(self._unwritten.popleft().result())
            self.written += 1
        output.flush()
        bar.update(self._answered - bar.n)
        if bar.disable and time.monotonic() - self._logged_at > _LOG_SECONDS:
            self._logged_at = time.monotonic()
            logger.info("Answered %s requests%s", f"{self._answered:,}", f" of {total:,}" if total else "")

    async def _answer(self, app: "FastAPI", number: int, line: bytes | None) -> bytes:
        try:
            request = lines.parse_line(number, line)
            if isinstance(request, lines.BadLine):
                status, result = 400, lines.error_line(request)
            else:
                status, request_id, body = await self._post_until_admitted(app, request)
                result = lines.response_line(request, status, request_id, body)
            self.failed += status != 200
            self._answered += 1
            self._unwritten_bytes += len(result)
            return result
        finally:
            self._running -= 1
            self._one_ended.set()

    async def _post_until_admitted(
        self, app: "FastAPI", request: lines.BatchRequest
    ) -> tuple[int, str, bytes]:
        """The queue is full only of this batch's own requests, so a 429 means to wait."""
        while (response := await _post(app, request.url, bytes(request.body), self._key))[0] == 429:
            await asyncio.sleep(_RETRY_SECONDS)
        if response[0] >= 500 and (problem := app.state.service.unhealthy()):
            raise LorakeetError(f"the batch stopped after {self.written:,} results: {problem}")
        return response


async def _post(app: "FastAPI", path: str, body: bytes, key: str) -> tuple[int, str, bytes]:
    """The status, the request's id and the body."""
    from lorakeet.api.calls import CallMiddleware  # This imports transformers, which start-up does later.

    headers = {
        "content-type": "application/json",
        "content-length": len(body),
        "authorization": f"Bearer {key}",
    }
    scope = {
        "type": "http",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": [(name.encode(), str(value).encode()) for name, value in headers.items()],
    }
    incoming: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent = []

    async def send(message: Any) -> None:
        sent.append(message)

    try:
        await CallMiddleware(app, app.state.service, outlets=())(scope, incoming.get, send)
    except Exception:
        if not sent:
            raise
        logger.exception("A request has failed")  # Starlette sends a 500, and then raises.
    start, *parts = sent
    request_id = dict(start["headers"]).get(b"x-request-id", b"").decode()
    return start["status"], request_id, b"".join(part.get("body", b"") for part in parts)
