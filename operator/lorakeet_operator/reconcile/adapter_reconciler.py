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
from lorakeet_operator.plan.base_model import mispinned_pods, pin_models
from lorakeet_operator.plan.catalog import MAX_BYTES, next_catalog, pods_by_revision
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.grants import exclusions, vouched
from lorakeet_operator.plan.pods import ServerPod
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
from lorakeet_operator.reconcile.cache import Key
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.owned import OwnedObjects
from lorakeet_operator.reconcile.pod_set import PodSet
from lorakeet_operator.render import secrets, server, workload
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
        self._stored = stored
        self._entries = {entry.name: entry for entry in stored.catalog.adapters}
        self._tenancy_since = stored.catalog.number
        """The number of a catalog that has the present tenants."""
        self._rendered_secret: Json | None = None
        self._propagation = PropagationTracker(
            self._stored.catalog, [tracked.adapter for tracked in tracker.refresh(time.time())]
        )
        self._adapters: list[Revisions] = []
        self._accesses: dict[str, Access] = {}
        """By namespace, for those that have adapters and may attach them."""
        self._mounted: list[str] = []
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

    async def reconcile(self, deployment: InferenceDeployment, tenants: TenantPlan, now: float) -> None:
        """Raises BlockedError if the catalog Secret cannot be written."""
        pins = pin_models(deployment.base_key, self._stored.pins, self._pod_set.servers)
        mispinned = mispinned_pods(pins, self._pod_set.servers)
        self._select_revisions(deployment, tenants, pins.get(deployment.base_key), now)
        checked_by = self._checker.checked_by
        # Before any wait: this forgets the checks that have passed, whose results have just been taken.
        self._checker.set_desired(
            {one.adapter.metadata.uid: one.checks for one in self._adapters if one.checks}
        )
        self.requeue_at = math.inf
        await self._publish_catalog(deployment, tenants, pins, checked_by, now)
        self.requeue_at = self._start_checks(deployment, mispinned, now)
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
            entries=self._entries,
            propagations=self._propagation.propagations,
            claims=self._mounted,
            claim_faults=await self._claim_faults(deployment.spec.max_replicas, now),
            needs_tenant_key=tenancy is not None and tenancy.full_access is None,
        )
        deferred_until = self._tracker.update_statuses(self._adapters, status_context, now)
        self.requeue_at = min(self.requeue_at, deferred_until)

    def _select_revisions(
        self, deployment: InferenceDeployment, tenants: TenantPlan, base_pin: Pin | None, now: float
    ) -> None:
        """Decides what each adapter serves, from its spec and the results of its checks."""
        all_tracked = self._tracker.refresh(now)
        self._read_accesses(deployment, tenants, all_tracked)
        base = names.digest(deployment.metadata.uid, base_pin.revision) if base_pin else None
        base_unchanged, self._base = base == self._base, base
        excluded = exclusions(
            (tracked.adapter for tracked in all_tracked),
            self._accesses,
            deployment.base_names,
            tenants.accepted or (),
        )
        self._adapters = []
        for tracked in all_tracked:
            adapter, uid, cached = tracked.adapter, tracked.adapter.metadata.uid, tracked.cached_revisions
            access = self._accesses.get(adapter.metadata.namespace) or Access(self._key.name, (), {})
            if why := excluded.get(uid):
                revisions = exclude_from_catalog(adapter, access, tracked.stable, tracked.canary, why)
                tracked.vouched_under = None
            elif base_unchanged and cached and cached.access is access:
                revisions = cached
            else:
                self._vouch(tracked, access)
                results = CheckResults(
                    stable=tracked.stable,
                    canary=tracked.canary,
                    fresh=self._checker.passed(uid, access.confinement),
                    refusals=self._checker.refusals(uid),
                )
                revisions = select_revisions(adapter, results, access, base)
            if revisions is not cached:
                tracked.set_revisions(revisions)
            self._adapters.append(revisions)

    def _vouch(self, tracked: TrackedAdapter, access: Access) -> None:
        """Holds an adapter's pins against the stored catalog, when it is new here or its rights change."""
        if tracked.vouched_under == access.confinement:
            return
        tenancy = self._stored.catalog.tenancy
        earlier = (
            (one.sources for one in tenancy.tenants if one.name == access.tenant_name) if tenancy else ()
        )
        entry, sources = self._entries.get(access.served_name(tracked.adapter)), next(iter(earlier), [])
        tracked.stable = vouched(tracked.stable, access, entry, sources)
        tracked.canary = vouched(tracked.canary, access, entry, sources)
        tracked.vouched_under = access.confinement

    def _start_checks(self, deployment: InferenceDeployment, mispinned: list[ServerPod], now: float) -> float:
        """Runs pending checks on pods that have the spec's base model. Returns when a retry is due."""
        eligible = [
            pod
            for pod in self._pod_set.servers
            if pod.ready and pod.reachable and pod.base_key == deployment.base_key and pod not in mispinned
        ]
        return self._checker.dispatch(eligible, self._tenancy_since, now)

    async def _publish_catalog(
        self,
        deployment: InferenceDeployment,
        tenants: TenantPlan,
        pins: dict[str, Pin],
        checked_by: dict[str, str],
        now: float,
    ) -> None:
        servers, previous = self._pod_set.servers, self._stored
        tenancy = tenants.tenancy and tenants.tenancy.model_copy(
            update={"discovery_url": self._discovery_url(deployment)}
        )
        catalog = next_catalog(
            previous.catalog,
            self._adapters,
            servers,
            now,
            checked_by=checked_by,
            tenancy=tenancy,
            max_bytes=MAX_BYTES - len(secrets.encode_tenants(tenants.accepted)),
        )
        stored, secret = secrets.StoredCatalog(catalog, pins, tenants.accepted), self._rendered_secret
        if secret is None or stored != previous:
            secret = secrets.catalog_secret(deployment, stored)
        # Store before pushing, so that a restarted pod never knows fewer adapters than it did before.
        await self._owned.apply(secret)
        self._stored, self._rendered_secret = stored, secret
        self._entries = {entry.name: entry for entry in catalog.adapters}
        if tenancy != previous.catalog.tenancy:
            self._tenancy_since = catalog.number
        self._pod_set.push_catalog(catalog)
        self._propagation.observe(catalog, servers)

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
