"""Follows Secrets that a deployment names, such as those of its API keys, so that an edit counts at once.

They carry no label, so the operator's cache lacks them. One watch of the namespace's Secrets, which is sent
only their metadata, says when to read one again.
"""

import asyncio
import logging
from collections.abc import Callable

from lorakeet_operator import kinds
from lorakeet_operator.reconcile import metrics
from lorakeet_operator.reconcile.kube import ApiError, KubeClient
from lorakeet_operator.render.secrets import secret_data

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1
_READS_AT_ONCE = 8


class SecretWatch:
    def __init__(self, kube: KubeClient, namespace: str, enqueue: Callable[[], None]) -> None:
        self._kube = kube
        self._namespace = namespace
        self._enqueue = enqueue
        self._data: dict[str, dict[str, bytes] | None] = {}
        self._current: set[str] = set()
        """Those of which no change has been seen since their read began."""
        self._reading = asyncio.Semaphore(_READS_AT_ONCE)
        self._task: asyncio.Task[None] | None = None

    async def read(self, names: set[str]) -> dict[str, dict[str, bytes] | None]:
        """Returns these Secrets' data, or None for one that is missing, and follows only them from now on."""
        if not names:
            self.close()
        elif self._task is None:
            self._task = asyncio.create_task(self._watch())
        self._current &= names
        await asyncio.gather(*map(self._read_one, names - self._current))
        self._data = {name: self._data[name] for name in names}
        return dict(self._data)

    def close(self) -> None:
        if self._task:
            self._task.cancel()
            self._task = None

    async def _read_one(self, name: str) -> None:
        async with self._reading:
            self._current.add(name)
            try:
                secret = await self._kube.get(kinds.SECRET, self._namespace, name)
            except ApiError:
                self._current.discard(name)
                raise
        self._data[name] = None if secret is None else secret_data(secret)

    async def _watch(self) -> None:
        while True:
            try:
                async for name in self._kube.watch_names(kinds.SECRET, self._namespace):
                    if changed := self._current & {name} if name else set(self._current):
                        self._current -= changed
                        self._enqueue()
            except ApiError as error:
                metrics.ERRORS.labels("resync").inc()
                logger.warning("cannot watch the Secrets of %s: %s", self._namespace, error)
            await asyncio.sleep(_RETRY_SECONDS)
