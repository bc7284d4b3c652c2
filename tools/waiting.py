"""Waiting on a condition."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_for(probe: Callable[[], T | None], what: str = "", timeout: float = 120, interval: float = 0.2) -> T:
    """The first true value that `probe` returns. What it raises counts as "not yet" until the deadline."""
    deadline = time.monotonic() + timeout
    while True:
        cause = None
        try:
            if value := probe():
                return value
        except Exception as error:
            cause = error
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what or probe}") from cause
        time.sleep(interval)
