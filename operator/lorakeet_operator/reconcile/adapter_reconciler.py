"""The adapters' half of a pass: have them checked, store the catalog, send it out, and report."""

import math
import time

from lorakeet.common.catalog import Pin
from lorakeet.common.sources import InvalidSourceError
from lorakeet_operator import kinds
from lorakeet_operator.plan.access import Access, read_credentials, unshareable
from lorakeet_operator.plan.adapter_status import StatusContext
from lorakeet_operator.plan.base_model import mispinned_pods, pin_models
from lorakeet_operator.plan.catalog import holders, next_catalog
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.propagation import PropagationTracker
from lorakeet_operator.plan.revisions import CheckResults, Revisions, choose, name_conflicts, withheld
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

_CLAIM_SECONDS = 50
"""How long a claim's access modes are trusted. They cannot change, but the claim can be made anew."""


class AdapterReconciler:
    """Lives as long as one InferenceDeployment does."""

    def __init__(
        self, context: Context, key: Key, tracker: AdapterStatusTracker, pod_set: PodSet, owned: OwnedObjects
    ) -> None:
        self._context = context
        self._key = key
        self._tracker = tracker
        self._pod_set = pod_set
        self._owned = owned
        self._checks = AdapterChecker(pod_set)
        self._stored = secrets.read_stored(owned.secret(names.catalog_secret(key.name)))
        self._secret: Json | None = None
        self._propagation = PropagationTracker(
            self._stored.catalog, [one.adapter for one in tracker.read(time.time())]
        )
        self._adapters: list[Revisions] = []
        self._access = Access(key.name, (), {})
        self._base: str | None = None
        self._claims: dict[str, tuple[float, Json | None]] = {}
        self.due = math.inf
        """When a retry or a held-back status needs a pass."""

    @property
    def needs_pod(self) -> bool:
        return self._checks.unanswered

    def pin(self, deployment: InferenceDeployment) -> Pin | None:
        return self._stored.pins.get(deployment.base_key)

    def close(self) -> None:
        self._checks.want({}, [], 0)

    async def publish(self, deployment: InferenceDeployment, now: float) -> None:
        servers = self._pod_set.servers
        pins = pin_models(deployment.base_key, self._stored.pins, servers)
        pin = pins.get(deployment.base_key)
        self._choose(deployment, names.digest(deployment.metadata.uid, pin.revision) if pin else None, now)

        mispinned, checkers = mispinned_pods(pins, servers), self._checks.checkers
        able = [one for one in servers if one.ready and one.answering and one.base_key == deployment.base_key]
        wanted = {one.adapter.metadata.uid: one.checks for one in self._adapters if one.checks}
        self.due = self._checks.want(wanted, [one for one in able if one not in mispinned], now)

        catalog = next_catalog(self._stored.catalog, self._adapters, servers, self._access, now, checkers)
        stored, secret = secrets.Stored(catalog, pins), self._secret
        if secret is None or catalog is not self._stored.catalog or pins != self._stored.pins:
            secret = secrets.catalog_secret(deployment, stored)
        # The Secret comes first: no pod may know of an adapter that its successor would not.
        await self._owned.apply(secret)
        self._stored, self._secret = stored, secret
        self._pod_set.publish(catalog)
        self._propagation.observe(catalog, servers)
        for mispinned_pod in mispinned:
            await self._context.kube.delete(kinds.POD, mispinned_pod.body)

    async def report(
        self, deployment: InferenceDeployment, outage: Cause | None, blocked: Cause | None, now: float
    ) -> None:
        status_context = StatusContext(
            access=self._access,
            outage=outage,
            unpublished=blocked,
            ready=[one for one in self._pod_set.servers if one.ready],
            holders=holders(self._pod_set.servers),
            entries={entry.name: entry for entry in self._stored.catalog.adapters},
            propagations=self._propagation.propagations,
            claim_faults=await self._claim_faults(deployment.spec.most_replicas, now),
        )
        self.due = min(self.due, self._tracker.report(self._adapters, status_context, now))

    def _choose(self, deployment: InferenceDeployment, base: str | None, now: float) -> None:
        all_tracked = self._tracker.read(now)
        access = self._read_access(deployment, all_tracked)
        steady = (access, base) == (self._access, self._base)
        self._access, self._base = access, base
        conflicts = name_conflicts((tracked.adapter for tracked in all_tracked), deployment.base_names)
        self._adapters = []
        for tracked in all_tracked:
            adapter, uid = tracked.adapter, tracked.adapter.metadata.uid
            if conflict := conflicts.get(adapter.metadata.name):
                revisions = withheld(adapter, tracked.stable, tracked.canary, conflict)
            elif steady and tracked.settled:
                revisions = tracked.settled
            else:
                known = CheckResults(
                    tracked.stable, tracked.canary, self._checks.passed(uid), self._checks.refusals(uid)
                )
                revisions = choose(adapter, known, access, base)
            if revisions is not tracked.settled:
                tracked.take(revisions)
            self._adapters.append(revisions)

    def _read_access(self, deployment: InferenceDeployment, all_tracked: list[TrackedAdapter]) -> Access:
        named = {tracked.adapter.secret_name for tracked in all_tracked}
        named |= {
            one.secret_name for tracked in all_tracked for one in (tracked.stable, tracked.canary) if one
        }
        cache, namespace = self._context.cache, self._key.namespace
        found = {
            name: read_credentials(name, cache.get(kinds.SECRET, Key(namespace, name)))
            for name in named
            if name
        }
        try:
            claims = server.claims(deployment.spec)
        except InvalidSourceError:
            claims = deployment.spec.adapters.claims
        return Access(self._key.name, claims, found)

    async def _claim_faults(self, replicas: int, now: float) -> dict[str, Cause]:
        faults = {}
        for name in self._access.claims if replicas > 1 and self._adapters else ():
            read_at, claim = self._claims.get(name, (0, None))
            if claim is None or now - read_at > _CLAIM_SECONDS:
                claim = await self._context.kube.get(kinds.CLAIM, self._key.namespace, name)
                self._claims[name] = now, claim
            if fault := unshareable(name, claim, replicas):
                faults[name] = fault
        return faults
