"""Reconciles one deployment's LoRAAdapters: has them checked, publishes the catalog, and updates statuses."""

import math
import time
from collections.abc import Callable

from lorakeet.common.catalog import Pin
from lorakeet.common.sources import InvalidSourceError
from lorakeet_operator import kinds
from lorakeet_operator.plan.access import Access, claim_sharing_fault, read_credentials
from lorakeet_operator.plan.adapter_status import StatusContext
from lorakeet_operator.plan.base_model import mispinned_pods, pin_models
from lorakeet_operator.plan.catalog import next_catalog, pods_by_revision
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.pods import ServerPod
from lorakeet_operator.plan.propagation import PropagationTracker
from lorakeet_operator.plan.revisions import (
    CheckResults,
    Revisions,
    exclude_from_catalog,
    name_conflicts,
    select_revisions,
)
from lorakeet_operator.reconcile.adapter_checker import AdapterChecker
from lorakeet_operator.reconcile.adapter_tracker import AdapterStatusTracker, TrackedAdapter
from lorakeet_operator.reconcile.cache import Key
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.owned import OwnedObjects
from lorakeet_operator.reconcile.pod_set import PodSet
from lorakeet_operator.render import secrets, server
from lorakeet_operator.resources import names
from lorakeet_operator.resources.deployment import InferenceDeployment
from lorakeet_operator.resources.fields import Json

_CLAIM_CACHE_SECONDS = 50
"""How long a claim's access modes are cached. They are immutable, but the claim can be recreated."""


class AdapterReconciler:
    """Lives as long as one InferenceDeployment does."""

    def __init__(
        self,
        context: Context,
        key: Key,
        *,
        tracker: AdapterStatusTracker,
        pod_set: PodSet,
        owned: OwnedObjects,
        enqueue: Callable[[], None],
    ) -> None:
        self._context = context
        self._key = key
        self._tracker = tracker
        self._pod_set = pod_set
        self._owned = owned
        self._checker = AdapterChecker(pod_set, enqueue)
        self._stored = secrets.read_catalog_secret(owned.secret(names.catalog_secret(key.name)))
        self._rendered_secret: Json | None = None
        self._propagation = PropagationTracker(
            self._stored.catalog, [tracked.adapter for tracked in tracker.refresh(time.time())]
        )
        self._adapters: list[Revisions] = []
        self._access = Access(key.name, (), {})
        self._base: str | None = None
        self._claims: dict[str, tuple[float, Json | None]] = {}
        self.requeue_at = math.inf
        """When a check is to be retried, or a deferred status is to be written."""

    @property
    def needs_pod(self) -> bool:
        """A check is pending, so a deployment that has scaled to zero must start a pod."""
        return self._checker.has_first_attempts

    def base_pin(self, deployment: InferenceDeployment) -> Pin | None:
        return self._stored.pins.get(deployment.base_key)

    def close(self) -> None:
        self._checker.set_desired({})

    async def reconcile(self, deployment: InferenceDeployment, now: float) -> None:
        """Raises BlockedError if the catalog Secret cannot be written."""
        pins = pin_models(deployment.base_key, self._stored.pins, self._pod_set.servers)
        mispinned = mispinned_pods(pins, self._pod_set.servers)
        self._select_revisions(deployment, pins.get(deployment.base_key), now)
        # Read first: the next step forgets the checks that have just passed.
        checked_by = self._checker.checked_by
        self.requeue_at = self._start_checks(deployment, mispinned, now)
        await self._publish_catalog(deployment, pins, checked_by, now)
        for pod in mispinned:
            await self._context.kube.delete(kinds.POD, pod.body)

    async def update_statuses(
        self, deployment: InferenceDeployment, *, outage: Cause | None, blocked: Cause | None, now: float
    ) -> None:
        status_context = StatusContext(
            access=self._access,
            outage=outage,
            publish_error=blocked,
            ready=[pod for pod in self._pod_set.servers if pod.ready],
            pods_by_revision=pods_by_revision(self._pod_set.servers),
            entries={entry.name: entry for entry in self._stored.catalog.adapters},
            propagations=self._propagation.propagations,
            claim_faults=await self._claim_faults(deployment.spec.max_replicas, now),
        )
        deferred_until = self._tracker.update_statuses(self._adapters, status_context, now)
        self.requeue_at = min(self.requeue_at, deferred_until)

    def _select_revisions(self, deployment: InferenceDeployment, base_pin: Pin | None, now: float) -> None:
        """Decides what each adapter serves, from its spec and the results of its checks."""
        all_tracked = self._tracker.refresh(now)
        access = self._read_access(deployment, all_tracked)
        base = names.digest(deployment.metadata.uid, base_pin.revision) if base_pin else None
        inputs_unchanged = (access, base) == (self._access, self._base)
        self._access, self._base = access, base
        conflicts = name_conflicts((tracked.adapter for tracked in all_tracked), deployment.base_names)
        self._adapters = []
        for tracked in all_tracked:
            adapter, uid = tracked.adapter, tracked.adapter.metadata.uid
            if conflict := conflicts.get(adapter.metadata.name):
                revisions = exclude_from_catalog(adapter, tracked.stable, tracked.canary, conflict)
            elif inputs_unchanged and tracked.cached_revisions:
                revisions = tracked.cached_revisions
            else:
                results = CheckResults(
                    stable=tracked.stable,
                    canary=tracked.canary,
                    fresh=self._checker.passed(uid),
                    refusals=self._checker.refusals(uid),
                )
                revisions = select_revisions(adapter, results, access, base)
            if revisions is not tracked.cached_revisions:
                tracked.set_revisions(revisions)
            self._adapters.append(revisions)

    def _start_checks(self, deployment: InferenceDeployment, mispinned: list[ServerPod], now: float) -> float:
        """Runs pending checks on pods that have the spec's base model. Returns when a retry is due."""
        self._checker.set_desired(
            {one.adapter.metadata.uid: one.checks for one in self._adapters if one.checks}
        )
        eligible = [
            pod
            for pod in self._pod_set.servers
            if pod.ready and pod.reachable and pod.base_key == deployment.base_key and pod not in mispinned
        ]
        return self._checker.dispatch(eligible, now)

    async def _publish_catalog(
        self, deployment: InferenceDeployment, pins: dict[str, Pin], checked_by: dict[str, str], now: float
    ) -> None:
        servers, previous = self._pod_set.servers, self._stored
        catalog = next_catalog(previous.catalog, self._adapters, servers, self._access, now, checked_by)
        stored, secret = secrets.StoredCatalog(catalog, pins), self._rendered_secret
        if secret is None or catalog is not previous.catalog or pins != previous.pins:
            secret = secrets.catalog_secret(deployment, stored)
        # Store before pushing, so that a restarted pod never knows fewer adapters than it did before.
        await self._owned.apply(secret)
        self._stored, self._rendered_secret = stored, secret
        self._pod_set.push_catalog(catalog)
        self._propagation.observe(catalog, servers)

    def _read_access(self, deployment: InferenceDeployment, all_tracked: list[TrackedAdapter]) -> Access:
        secret_names = {tracked.adapter.secret_name for tracked in all_tracked}
        secret_names |= {
            one.secret_name for tracked in all_tracked for one in (tracked.stable, tracked.canary) if one
        }
        cache, namespace = self._context.cache, self._key.namespace
        credentials = {
            name: read_credentials(name, cache.get(kinds.SECRET, Key(namespace, name)))
            for name in secret_names
            if name
        }
        try:
            claims = server.claims(deployment.spec)
        except InvalidSourceError:
            claims = deployment.spec.adapters.claims
        return Access(self._key.name, claims, credentials)

    async def _claim_faults(self, replicas: int, now: float) -> dict[str, Cause]:
        """The claims that `replicas` pods cannot share, by name."""
        if replicas <= 1 or not self._adapters:
            return {}
        faults = {}
        for name in self._access.claims:
            read_at, claim = self._claims.get(name, (0, None))
            if claim is None or now - read_at > _CLAIM_CACHE_SECONDS:
                claim = await self._context.kube.get(kinds.CLAIM, self._key.namespace, name)
                self._claims[name] = now, claim
            if fault := claim_sharing_fault(name, claim, replicas):
                faults[name] = fault
        return faults
