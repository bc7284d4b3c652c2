"""uvicorn's HTTP protocol, with limits on a request's head, and fixes for three kinds of client.

- Java's client offers HTTP/2 with an Upgrade header, and the parser drops the body of any such request.
- An HTTP/1.0 client, such as nginx by default, does not understand the chunked encoding that uvicorn uses.
- urllib sends its whole body before it reads. Closing the connection early resets it, and loses the response.
"""

import asyncio
import contextlib
import functools
import re
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from lorakeet.api import limits

_UPGRADE = b"upgrade:"
_UPGRADE_LINE = re.compile(rb"^upgrade:.*\n", re.IGNORECASE | re.MULTILINE)
_BLANK_LINE = re.compile(rb"\n\r?\n")
_DISCARD_SECONDS = 30
_DISCARD_PAUSE_SECONDS = 0.005


class Protocol(HttpToolsProtocol):
    _head_bytes: int | None = 0
    """The size so far of the request line and headers. None while the body is being read."""
    _line_start = b""
    """The head's unfinished line. It is withheld from the parser while it may be an Upgrade header."""
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_head_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_head_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            data = self._without_upgrade(data)
        super().data_received(data)
        if self._head_bytes and not self.transport.is_closing():
            self._start_head_timer()
            if self._head_bytes > limits.HEAD_BYTES:
                self.send_400_response(f"The URL and headers are larger than {limits.HEAD_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes, self._line_start = None, b""
        self._stop_head_timer()
        super().on_headers_complete()
        if not self.cycle.keep_alive:
            self.cycle.send = functools.partial(_send_before_closing, self.cycle)  # type: ignore[method-assign]

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        if self.cycle.response_complete and not self.flow.read_paused:
            # The rest of a refused body is discarded. Unpaused, libuv reads megabytes of it at a time.
            self.flow.pause_reading()
            self.loop.call_later(_DISCARD_PAUSE_SECONDS, self._resume_reading)

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    def _without_upgrade(self, data: bytes) -> bytes:
        """The head may arrive in any number of packets, and the last one may hold some of the body."""
        already_parsed = 0 if _may_be_upgrade(self._line_start) else len(self._line_start)
        data = self._line_start + data
        blank_line = _BLANK_LINE.search(b"\n" + data)
        end = blank_line.start() if blank_line else data.rfind(b"\n") + 1
        lines, rest = _UPGRADE_LINE.sub(b"", data[:end]), data[end:]
        self._line_start = b"" if blank_line else rest[: len(_UPGRADE)]
        if not blank_line and _may_be_upgrade(rest):
            rest = b""
        return (lines + rest)[already_parsed:]

    def _start_head_timer(self) -> None:
        if not self._head_timer:
            self._head_timer = self.loop.call_later(limits.HEAD_SECONDS, self._on_head_timeout)

    def _on_head_timeout(self) -> None:
        self._head_timer = None
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
        else:  # Some clients send a blank line after a body, and its response may stream for longer.
            self._start_head_timer()

    def _stop_head_timer(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None


def _may_be_upgrade(line_start: bytes) -> bool:
    return _UPGRADE.startswith(line_start[: len(_UPGRADE)].lower())


async def _send_before_closing(cycle: RequestResponseCycle, message: Any) -> None:
    """Replaces `cycle.send` where the connection closes after the response."""
    is_start = message["type"] == "http.response.start"
    if cycle.scope["http_version"] == "1.0":
        # The end of the connection marks the end of the body.
        cycle.chunked_encoding = False
        cycle.expected_content_length = len(message.get("body", b""))
    if is_start and cycle.more_body and not cycle.waiting_for_100_continue:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                while cycle.more_body and not cycle.disconnected:
                    await cycle.receive()
    await RequestResponseCycle.send(cycle, message)
