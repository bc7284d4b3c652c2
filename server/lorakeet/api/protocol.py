"""uvicorn's HTTP protocol, with two gaps closed."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from lorakeet.api import limits

# Java's client offers HTTP/2 by default, and the parser drops the body of any request that offers an upgrade.
_OFFER = b"\r\nUpgrade: h2c\r\n"


class Protocol(HttpToolsProtocol):
    _head_bytes: int | None = 0
    """Of a request's line and headers, which the parser would gather without end. None during its body."""

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            data = data.replace(_OFFER, b"\r\n", 1)
        super().data_received(data)
        if (self._head_bytes or 0) > limits.HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The URL and headers are larger than {limits.HEAD_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()
