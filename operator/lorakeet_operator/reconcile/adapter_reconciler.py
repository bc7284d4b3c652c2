"""Reconciles one deployment's LoRAAdapters: has them checked, publishes the catalog, and updates statuses."""

import math
import time
from collections import defaultdict
from collections.abc import Callable

from lorakeet.common.catalog import Pin
from lorakeet.common.sources import InvalidSourceError
from lorakeet_operator import kinds
from lorakeet_operator.plan.access import Access, claim_sharing_fault, read_credentials
from lorakeet_operator.plan.adapter_status import StatusContext
from lorakeet_operator.plan.base_change import old_base, staged_revisions
from lorakeet_operator.plan.base_model import mispinned_pods, pin_models
from lorakeet_operator.plan.catalog import MAX_BYTES, Bases, next_catalog, pods_by_revision
from lorakeet_operator.plan.checks import Base
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.grants import exclusions, vouched
from lorakeet_operator.plan.propagation import PropagationTracker
from lorakeet_operator.plan.revisions import (
    CheckResults,
    Revisions,
    exclude_from_catalog,
    select_revisions,
)
from lorakeet_operator.plan.tenants import TenantPlan
from lorakeet_operator.reconcile.adapter_checker import AdapterChecker
from lorakeet_operator.reconcile.adapter_tracker import AdapterStatusTracker, TrackedAdapter
from lorakeet_operator.reconcile.base_change_reconciler import BaseChangeReconciler, Hold
from lorakeet_operator.reconcile.cache import Key
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.follower import Follower
from lorakeet_operator.reconcile.owned import OwnedObjects
from lorakeet_operator.reconcile.pod_set import PodSet
from lorakeet_operator.render import secrets, server, workload
from lorakeet_operator.resources import names
from lorakeet_operator.resources.adapter import CheckedRevision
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
        stored: secrets.StoredCatalog,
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
        self._follower = Follower(pod_set.client, enqueue)
        self._base_change = BaseChangeReconciler(context, key.namespace, pod_set, enqueue)
        self._stored = stored
        self._tenancy_since = stored.catalog.number
        """The number of a catalog that has the present tenants."""
        self._rendered_secret: Json | None = None
        self._propagation = PropagationTracker(
            stored.catalog.number,
            stored.entries.values(),
            [tracked.adapter for tracked in tracker.refresh(time.time())],
        )
        self._adapters: list[Revisions] = []
        self._accesses: dict[str, Access] = {}
        """By namespace, for those that have adapters and may attach them."""
        self._mounted: list[str] = []
        self._base: Base | None = None
        self._claims: dict[str, tuple[float, Json | None]] = {}
        self.requeue_at = math.inf
        """When a check is to be retried, or a deferred status is to be written."""

    @property
    def needs_pod(self) -> bool:
        """A check is pending, so a deployment that has scaled to zero must start a pod."""
        return self._checker.has_first_attempts or self._base_change.needs_pod

    @property
    def hold(self) -> Hold | None:
        return self._base_change.hold

    def base_pin(self, deployment: InferenceDeployment) -> Pin | None:
        """That of the base which the servers' template names."""
        old = self._stored.notes.old_base
        return self._stored.pins.get(old.key if old and self.hold else deployment.base_key)

    def close(self) -> None:
        self._checker.set_desired({})
        self._follower.set_desired([], [])
        self._base_change.close()

    async def reconcile(self, deployment: InferenceDeployment, tenants: TenantPlan, now: float) -> None:
        """Raises BlockedError if the catalog Secret cannot be written."""
        stored, servers, template = self._stored, self._pod_set.servers, self._owned.server_template()
        pins = pin_models([deployment.base_key, *stored.pins], stored.pins, servers)
        old = old_base(deployment.base_key, stored.notes.old_base, template, pins, servers)
        serving = old.key if old else deployment.base_key
        pins = pin_models([deployment.base_key, serving], pins, servers)
        mispinned = mispinned_pods(pins, servers)
        pods = [one for one in servers if one.ready and one.reachable and one.base_key == serving]
        pods = [one for one in pods if one not in mispinned]
        await self._base_change.read_new_base(deployment, old)

        # Nothing waits in this part, so no result of a check can arrive between being read and forgotten.
        staged = self._select_revisions(deployment, tenants, pins.get(serving), old is not None, now)
        checked_by = self._checker.checked_by
        self._checker.set_desired(
            {one.adapter.metadata.uid: one.checks for one in self._adapters if one.checks}
        )
        self._follower.set_desired(self._adapters, pods)
        self._base_change.assess(deployment, old, self._adapters, staged=staged, template=template)

        self.requeue_at = math.inf
        notes = secrets.Notes(tenants=tenants.accepted, old_base=old)
        await self._publish_catalog(deployment, tenants, pins, notes, checked_by, now)
        self.requeue_at = min(
            self._checker.dispatch(pods, self._tenancy_since, now),
            self._base_change.dispatch(pods, self._tenancy_since, now),
        )
        for pod in mispinned:
            await self._context.kube.delete(kinds.POD, pod.body)

    async def update_statuses(
        self, deployment: InferenceDeployment, *, outage: Cause | None, blocked: Cause | None, now: float
    ) -> None:
        tenancy = self._stored.catalog.tenancy
        status_context = StatusContext(
            outage=outage,
            publish_error=blocked,
            ready=[pod for pod in self._pod_set.servers if pod.ready],
            pods_by_revision=pods_by_revision(self._pod_set.servers),
            entries=self._stored.entries,
            propagations=self._propagation.propagations,
            claims=self._mounted,
            claim_faults=await self._claim_faults(deployment.spec.max_replicas, now),
            needs_tenant_key=tenancy is not None and tenancy.full_access is None,
            fitness=self._base_change.fitness,
            following={uid: one.cause for uid, one in self._follower.followed.items()},
        )
        deferred_until = self._tracker.update_statuses(self._adapters, status_context, now)
        self.requeue_at = min(self.requeue_at, deferred_until)

    def _select_revisions(
        self,
        deployment: InferenceDeployment,
        tenants: TenantPlan,
        pin: Pin | None,
        changing: bool,
        now: float,
    ) -> dict[str, list[CheckedRevision]]:
        """Decides what each adapter serves, from its spec and the results of its checks.

        Returns, by UID, the revisions that the stored catalog holds ready for a new base.
        """
        all_tracked, stored = self._tracker.refresh(now), self._stored
        self._read_accesses(deployment, tenants, all_tracked)
        base = Base(names.digest(deployment.metadata.uid, pin.revision), pin.revision) if pin else None
        base_unchanged, self._base = base == self._base, base
        old = stored.notes.old_base
        arrived = not changing and old is not None and old.key != deployment.base_key
        excluded = exclusions(
            (tracked.adapter for tracked in all_tracked),
            self._accesses,
            deployment.base_names,
            tenants.accepted or (),
        )
        self._adapters, staged = [], {}
        for tracked in all_tracked:
            adapter, uid, cached = tracked.adapter, tracked.adapter.metadata.uid, tracked.cached_revisions
            access = self._accesses.get(adapter.metadata.namespace) or Access(self._key.name, (), {})
            update = self._follower.updates(uid, access.confinement)
            if why := excluded.get(uid):
                revisions = exclude_from_catalog(adapter, access, tracked.stable, tracked.canary, why)
                tracked.vouched_under = None
            elif base_unchanged and cached and cached.access is access and not update:
                revisions = cached
            else:
                self._vouch(tracked, access)
                staged[uid] = staged_revisions(stored, adapter, access, tracked.stable)
                passed = self._checker.passed(uid, access.confinement)
                results = CheckResults(
                    stable=tracked.stable,
                    canary=tracked.canary,
                    fresh=[*update, *passed, *(staged[uid] if arrived else ())],
                    refusals=self._checker.refusals(uid),
                )
                revisions = select_revisions(adapter, results, access, base, changing)
            if revisions is not cached:
                tracked.set_revisions(revisions)
            self._adapters.append(revisions)
        return staged

    def _vouch(self, tracked: TrackedAdapter, access: Access) -> None:
        """Holds an adapter's pins against the stored catalog, when it is new here or its rights change."""
        if tracked.vouched_under != access.confinement:
            entry, tenancy = (
                self._stored.entries.get(access.served_name(tracked.adapter)),
                self._stored.catalog.tenancy,
            )
            tracked.stable = vouched(tracked.stable, access, entry, tenancy)
            tracked.canary = vouched(tracked.canary, access, entry, tenancy)
            tracked.vouched_under = access.confinement

    async def _publish_catalog(
        self,
        deployment: InferenceDeployment,
        tenants: TenantPlan,
        pins: dict[str, Pin],
        notes: secrets.Notes,
        checked_by: dict[str, str],
        now: float,
    ) -> None:
        servers, previous, fitness = self._pod_set.servers, self._stored, self._base_change.fitness
        tenancy = tenants.tenancy and tenants.tenancy.model_copy(
            update={"discovery_url": self._discovery_url(deployment)}
        )
        serving = self._base.revision if self._base else ""
        bases = Bases(
            old=serving,
            successors={
                one.name: found.on_new_base
                for one in self._adapters
                if (found := fitness.get(one.adapter.metadata.uid)) and found.on_new_base != one.served
            },
            draining={pin.revision for pin in pins.values()} - {serving},
        )
        catalog = next_catalog(
            previous.catalog,
            self._adapters,
            servers,
            now,
            checked_by=checked_by,
            tenancy=tenancy,
            bases=bases,
            max_bytes=MAX_BYTES - len(notes.encode()),
        )
        stored, secret = secrets.StoredCatalog(catalog, pins, notes), self._rendered_secret
        if secret is not None and stored == previous:
            stored = previous
        else:
            secret = secrets.catalog_secret(deployment, stored)
        # Store before pushing, so that a restarted pod never knows fewer adapters than it did before.
        await self._owned.apply(secret)
        self._stored, self._rendered_secret = stored, secret
        if tenancy != previous.catalog.tenancy:
            self._tenancy_since = catalog.number
        self._pod_set.push_catalog(catalog)
        self._propagation.observe(catalog.number, stored.entries.values(), servers)

    def _discovery_url(self, deployment: InferenceDeployment) -> str:
        """That of the Service which always selects the server pods, once it has an address."""
        name = self._key.name
        service = self._owned.service(
            names.pods_service(name) if deployment.spec.routing.mode == "Gateway" else name
        )
        return workload.address_url(service["spec"]["clusterIP"]) if service else ""

    def _read_accesses(
        self, deployment: InferenceDeployment, tenants: TenantPlan, all_tracked: list[TrackedAdapter]
    ) -> None:
        """An Access that has not changed stays the same object, so that its adapters are not planned anew."""
        try:
            self._mounted = server.claims(deployment.spec)
        except InvalidSourceError:
            self._mounted = deployment.spec.adapters.claims
        secret_names: dict[str, set[str | None]] = defaultdict(set)
        for tracked in all_tracked:
            used = secret_names[tracked.adapter.metadata.namespace]
            used.add(tracked.adapter.secret_name)
            used.update(one.secret_name for one in (tracked.stable, tracked.canary) if one)
        previous, self._accesses = self._accesses, {}
        for namespace in secret_names.keys() & {self._key.namespace, *tenants.by_namespace}:
            credentials = {
                name: read_credentials(name, self._context.cache.get(kinds.SECRET, Key(namespace, name)))
                for name in secret_names[namespace]
                if name
            }
            access = Access(
                self._key.name,
                self._mounted,
                credentials,
                tenant=tenants.by_namespace.get(namespace),
                foreign_namespace=None if namespace == self._key.namespace else namespace,
            )
            self._accesses[namespace] = previous[namespace] if previous.get(namespace) == access else access

    async def _claim_faults(self, replicas: int, now: float) -> dict[str, Cause]:
        """The claims that `replicas` pods cannot share, by name."""
        if replicas <= 1 or not self._adapters:
            return {}
        faults = {}
        for name in self._mounted:
            read_at, claim = self._claims.get(name, (0, None))
            if claim is None or now - read_at > _CLAIM_CACHE_SECONDS:
                claim = await self._context.kube.get(kinds.CLAIM, self._key.namespace, name)
                self._claims[name] = now, claim
            if fault := claim_sharing_fault(name, claim, replicas):
                faults[name] = fault
        return faults
