"""Writes statuses and events in the background, so that thousands of writes do not block a reconcile."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus

from lorakeet_operator import kinds
from lorakeet_operator.kinds import Kind
from lorakeet_operator.plan.conditions import MAX_MESSAGE, Cause, timestamp
from lorakeet_operator.reconcile import metrics
from lorakeet_operator.reconcile.cache import Key, ObjectCache, version_of
from lorakeet_operator.reconcile.kube import ApiError, KubeClient
from lorakeet_operator.resources.fields import Json, Metadata, Model

logger = logging.getLogger(__name__)

_WRITERS = 8
_MAX_QUEUED_EVENTS = 10_000
_RETRY_SECONDS = 1


@dataclass(frozen=True)
class StatusUpdate:
    kind: Kind
    metadata: Metadata
    status: Model
    events: Sequence[Cause]
    on_done: Callable[[], None]
    """Enqueues another reconcile. Called whether or not the write succeeded."""


class StatusWriter:
    """A queue that keeps only the latest status of each object.

    A status submitted while a write to that object is in flight is dropped. That is safe because every write
    triggers another reconcile.
    """

    def __init__(self, kube: KubeClient, cache: ObjectCache) -> None:
        self._kube = kube
        self._cache = cache
        self._pending: dict[Kind, dict[str, StatusUpdate]] = {
            kinds.INFERENCE_DEPLOYMENT: {},
            kinds.ADAPTER: {},
        }
        self._writing: set[str] = set()
        self._work = asyncio.Event()
        self._events = asyncio.Queue[Json](_MAX_QUEUED_EVENTS)

    def submit(self, update: StatusUpdate) -> None:
        metadata = update.metadata
        live = self._cache.get(update.kind, Key(metadata.namespace, metadata.name))
        # A status computed from a stale object is dropped too: the newer version has enqueued a reconcile.
        if live and version_of(live) == metadata.resource_version and metadata.uid not in self._writing:
            self._pending[update.kind][metadata.uid] = update
            self._work.set()

    def cancel(self, kind: Kind, metadata: Metadata) -> None:
        self._pending[kind].pop(metadata.uid, None)

    async def run(self) -> None:
        await asyncio.gather(self._post_events(), *(self._write_statuses() for _ in range(_WRITERS)))

    async def _write_statuses(self) -> None:
        while True:
            queue = next((queue for queue in self._pending.values() if queue), None)
            if queue is None:
                self._work.clear()
                await self._work.wait()
                continue
            update = queue.pop(next(iter(queue)))
            self._writing.add(update.metadata.uid)
            try:
                await self._write(update)
            except ApiError as error:
                metrics.ERRORS.labels("status").inc()
                logger.warning("cannot write the status of %s: %s", _title(update), error)
                await asyncio.sleep(_RETRY_SECONDS)
            self._writing.remove(update.metadata.uid)
            update.on_done()

    async def _write(self, update: StatusUpdate) -> None:
        kind, metadata = update.kind, update.metadata
        patch: list[Json] = [
            {"op": "test", "path": "/metadata/uid", "value": metadata.uid},
            {"op": "add", "path": "/status", "value": update.status.dump()},
        ]
        path = f"{kind.path(metadata.namespace, metadata.name)}/status"
        try:
            # Strict, since with outdated CRDs a silently pruned field would cause the same write for ever.
            body = await self._kube.call("PATCH", path, patch, {"fieldValidation": "Strict"})
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return
            raise
        self._cache.put(kind, body)
        for cause in update.events:
            logger.info("%s: %s: %s", _title(update), cause.reason, cause.message)
            if not self._events.full():
                self._events.put_nowait(_event(kind, metadata, cause))

    async def _post_events(self) -> None:
        while True:
            event = await self._events.get()
            try:
                await self._kube.call("POST", kinds.EVENT.path(event["involvedObject"]["namespace"]), event)
            except ApiError as error:
                if "is being terminated" not in str(error):
                    metrics.ERRORS.labels("event").inc()
                    logger.warning("cannot post an event: %s", error)


def _title(update: StatusUpdate) -> str:
    return f"{update.kind.name} {update.metadata.namespace}/{update.metadata.name}"


def _event(kind: Kind, metadata: Metadata, cause: Cause) -> Json:
    now = timestamp(time.time())
    return {
        "metadata": {"generateName": f"{metadata.name[:50].rstrip('.-')}-"},
        "involvedObject": {
            "apiVersion": kind.api_version,
            "kind": kind.name,
            "namespace": metadata.namespace,
            "name": metadata.name,
            "uid": metadata.uid,
        },
        "type": "Warning" if cause.fault else "Normal",
        "reason": cause.reason,
        "message": cause.message[:MAX_MESSAGE],
        "source": {"component": "lorakeet-operator"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
