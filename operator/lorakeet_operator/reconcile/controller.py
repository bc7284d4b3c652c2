"""Keeps the cache in sync with the cluster, and runs one `Worker` for each InferenceDeployment."""

import asyncio
import contextlib
import logging
import time
from http import HTTPStatus

import aiohttp

from lorakeet_operator import kinds
from lorakeet_operator.reconcile import metrics
from lorakeet_operator.reconcile.cache import Key, ObjectCache, key_of, version_of
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.kube import ApiError, KubeClient
from lorakeet_operator.reconcile.scopes import Scopes
from lorakeet_operator.reconcile.status_writer import StatusWriter
from lorakeet_operator.reconcile.watch_monitor import WatchMonitor
from lorakeet_operator.reconcile.worker import Worker
from lorakeet_operator.resources.fields import Json
from lorakeet_operator.settings import Settings

logger = logging.getLogger(__name__)

RESYNC_SECONDS = 60
_MIN_RESYNC_SECONDS = 2
_MAX_BACKOFF_SECONDS = 15


class Controller:
    def __init__(self, settings: Settings, kube: KubeClient, pods: aiohttp.ClientSession) -> None:
        cache = ObjectCache(self._enqueue)
        self._scopes = Scopes(settings.namespaces)
        self._context = Context(settings, kube, cache, self._scopes, StatusWriter(kube, cache), pods)
        self._workers: dict[Key, Worker] = {}
        self._pending: set[Key] = set()
        """Keys enqueued before the cache first synced. Reconciling them then would publish a partial catalog.
        """
        self._resync_requested = {scope: asyncio.Event() for scope in self._scopes.all}
        self.connected = asyncio.Event()
        """Set once a list has succeeded, which shows that the CRDs are there."""
        self._tasks = asyncio.TaskGroup()
        self._errors: dict[str | None, str] = dict.fromkeys(self._scopes.all, "no list has succeeded yet")
        """Of each scope whose last list failed."""
        self._watches = WatchMonitor()

    @property
    def problem(self) -> str | None:
        """Why the operator does not see changes. One namespace that cannot be read is not enough."""
        problems = {self._errors.get(scope) or self._watch_problem(scope) for scope in self._scopes.all}
        return "; ".join(sorted(problems)) if all(problems) else None

    def _watch_problem(self, scope: str | None) -> str:
        stalled = " and ".join(kind.name for kind in self._watches.stalled(scope))
        return stalled and f"the watch of {stalled} has stalled, so changes are seen only once a minute"

    def on_watch_event(self, kind: kinds.Kind, change: str | None, body: Json) -> None:
        """`change` is the event's type, or None for an object that kopf listed while restarting its watch."""
        scope = self._scopes.of(key_of(body).namespace)
        self._watches.delivered(kind, scope, version_of(body))
        if change == "DELETED":
            self._context.cache.remove(kind, key_of(body), version_of(body))
        else:
            self._context.cache.put(kind, body)
        if change is None:
            # kopf does not say what was deleted while its watch was broken.
            self._resync_requested[scope].set()

    async def run(self) -> None:
        async with self._tasks:
            self._tasks.create_task(self._context.statuses.run())
            for scope in self._resync_requested:
                self._tasks.create_task(self._resync_loop(scope))

    async def _resync_loop(self, scope: str | None) -> None:
        """Lists everything each minute, and on request. Each namespace has its own, to fail separately."""
        requested, backoff = self._resync_requested[scope], _MIN_RESYNC_SECONDS
        while True:
            requested.clear()
            try:
                await self._list(scope)
            except ApiError as error:
                self._errors[scope] = str(error)
                if error.status == HTTPStatus.FORBIDDEN:
                    self._scopes.forbidden.add(scope)
                metrics.ERRORS.labels("resync").inc()
                logger.error("cannot list the objects of %s: %s", scope or "the cluster", error)
                await asyncio.sleep(backoff)
                backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
                continue
            backoff = _MIN_RESYNC_SECONDS
            await asyncio.sleep(_MIN_RESYNC_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RESYNC_SECONDS - _MIN_RESYNC_SECONDS):
                    await requested.wait()

    async def _list(self, scope: str | None) -> None:
        for kind in kinds.LISTED:
            try:
                bodies, version = await self._context.kube.list(kind, scope)
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                if kind is not kinds.INFERENCE_POOL:
                    raise ApiError(error.status, f"there is no CRD for {kind.name}. Apply crds/") from None
                continue
            self._context.cache.replace(kind, scope, bodies, version)
            if kind in kinds.WATCHED:
                self._watches.listed(kind, scope, map(version_of, bodies), time.monotonic())
        if problem := self._watch_problem(scope):
            logger.error("in %s, %s", scope or "the cluster", problem)
        self._errors.pop(scope, None)
        self._scopes.synced.add(scope)
        self._scopes.forbidden.discard(scope)
        self.connected.set()
        keys = {key for key in (*self._workers, *self._pending) if scope in (None, key.namespace)}
        self._pending -= keys
        for key in keys:
            self._enqueue(key)

    def _enqueue(self, key: Key) -> None:
        if self._scopes.is_syncing(key.namespace):
            self._pending.add(key)
        elif not key.name:
            for worker in self._workers.values():
                if worker.uses_secrets_of(key.namespace):
                    worker.enqueue()
        elif key in self._workers:
            self._workers[key].enqueue()
        else:
            self._workers[key] = Worker(self._context, key)
            self._tasks.create_task(self._run_worker(key))

    async def _run_worker(self, key: Key) -> None:
        await self._workers[key].run()
        del self._workers[key]
