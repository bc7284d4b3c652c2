"""Keeps the cache true, and one loop running for each deployment."""

import asyncio
import contextlib
import logging
from http import HTTPStatus

import aiohttp

from lorakeet_operator import kinds
from lorakeet_operator.reconcile import metrics
from lorakeet_operator.reconcile.cache import Key, ObjectCache, key_of, version_of
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.kube import ApiError, KubeClient
from lorakeet_operator.reconcile.status_writer import StatusWriter
from lorakeet_operator.reconcile.worker import Worker
from lorakeet_operator.resources.fields import Json
from lorakeet_operator.settings import Settings

logger = logging.getLogger(__name__)

RESYNC_SECONDS = 60
_LEAST_RESYNC_SECONDS = 2
_MAX_BACKOFF_SECONDS = 15


class Controller:
    def __init__(self, settings: Settings, kube: KubeClient, pods: aiohttp.ClientSession) -> None:
        cache = ObjectCache(self._changed)
        self._context = Context(settings, kube, cache, StatusWriter(kube, cache), pods)
        self._workers: dict[Key, Worker] = {}
        self._listed: set[str | None] = set()
        self._early: set[Key] = set()
        """Deployments seen before the first whole list. A catalog made then would lack adapters."""
        self._stale = {scope: asyncio.Event() for scope in settings.namespaces or (None,)}
        """By namespace, or None for the whole cluster."""
        self.connected = asyncio.Event()
        """Set once a list has succeeded, which shows that the CRDs are there."""
        self._tasks = asyncio.TaskGroup()

    def observe(self, kind: kinds.Kind, change: str | None, body: Json) -> None:
        """Takes one watch event. `change` is None where the watch has begun again from a list."""
        if change == "DELETED":
            self._context.cache.remove(kind, key_of(body), version_of(body))
        else:
            self._context.cache.put(kind, body)
        if change is None:
            # kopf does not say what was deleted while its watch was broken.
            self._stale[None if None in self._stale else key_of(body).namespace].set()

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.create_task(self._context.statuses.run())
            for scope in self._stale:
                self._tasks.create_task(self._keep_listing(scope))

    async def _keep_listing(self, scope: str | None) -> None:
        """A task for each namespace, so that one which is gone costs the others nothing."""
        stale, retry = self._stale[scope], _LEAST_RESYNC_SECONDS
        while True:
            stale.clear()
            try:
                await self._list(scope)
            except ApiError as error:
                metrics.ERRORS.labels("resync").inc()
                logger.error("cannot list the objects of %s: %s", scope or "the cluster", error)
                await asyncio.sleep(retry)
                retry = min(2 * retry, _MAX_BACKOFF_SECONDS)
                continue
            retry = _LEAST_RESYNC_SECONDS
            await asyncio.sleep(_LEAST_RESYNC_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RESYNC_SECONDS - _LEAST_RESYNC_SECONDS):
                    await stale.wait()

    async def _list(self, scope: str | None) -> None:
        for kind in kinds.LISTED:
            try:
                self._context.cache.replace(kind, scope, *await self._context.kube.list(kind, scope))
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                if kind is not kinds.INFERENCE_POOL:
                    raise ApiError(error.status, f"there is no CRD for {kind.name}. Apply crds/") from None
        self._listed.add(scope)
        self.connected.set()
        keys = {key for key in (*self._workers, *self._early) if scope in (None, key.namespace)}
        self._early -= keys
        for key in keys:
            self._changed(key)

    def _changed(self, key: Key) -> None:
        if self._listed.isdisjoint((None, key.namespace)):
            self._early.add(key)
        elif not key.name:
            for other, worker in self._workers.items():
                if other.namespace == key.namespace:
                    worker.wake()
        elif key in self._workers:
            self._workers[key].wake()
        else:
            self._workers[key] = Worker(self._context, key)
            self._tasks.create_task(self._run_worker(key))

    async def _run_worker(self, key: Key) -> None:
        await self._workers[key].run()
        del self._workers[key]
