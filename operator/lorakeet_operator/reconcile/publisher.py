"""The adapters' half of a pass: have them checked, store the catalog, send it out, and report."""

import math
import time

from lorakeet.common.catalog import Pin
from lorakeet.common.sources import InvalidSourceError
from lorakeet_operator import kinds
from lorakeet_operator.plan.access import Access, read_credentials, unshareable
from lorakeet_operator.plan.adapter_status import Surroundings
from lorakeet_operator.plan.base_model import pin_models, strays
from lorakeet_operator.plan.catalog import holders, next_catalog
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.delivery import Delivery
from lorakeet_operator.plan.revisions import Knowledge, Revisions, choose, name_conflicts, withheld
from lorakeet_operator.reconcile.cache import Key
from lorakeet_operator.reconcile.checks import Checks
from lorakeet_operator.reconcile.context import Context
from lorakeet_operator.reconcile.fleet import Fleet
from lorakeet_operator.reconcile.owned import Owned
from lorakeet_operator.reconcile.roster import Member, Roster
from lorakeet_operator.render import secrets, server
from lorakeet_operator.resources import names
from lorakeet_operator.resources.deployment import InferenceDeployment
from lorakeet_operator.resources.fields import Json

_CLAIM_SECONDS = 50
"""How long a claim's access modes are trusted. They cannot change, but the claim can be made anew."""


class Publisher:
    """Lives as long as one InferenceDeployment does."""

    def __init__(self, context: Context, key: Key, roster: Roster, fleet: Fleet, owned: Owned) -> None:
        self._context = context
        self._key = key
        self._roster = roster
        self._fleet = fleet
        self._owned = owned
        self._checks = Checks(fleet)
        self._stored = secrets.read_stored(owned.secret(names.catalog_secret(key.name)))
        self._secret: Json | None = None
        self._delivery = Delivery(self._stored.catalog, [one.adapter for one in roster.read(time.time())])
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
        servers = self._fleet.servers
        pins = pin_models(deployment.base_key, self._stored.pins, servers)
        pin = pins.get(deployment.base_key)
        self._choose(deployment, names.digest(deployment.metadata.uid, pin.revision) if pin else None, now)

        astray, checkers = strays(pins, servers), self._checks.checkers
        able = [one for one in servers if one.ready and one.answering and one.base_key == deployment.base_key]
        wanted = {one.adapter.metadata.uid: one.checks for one in self._adapters if one.checks}
        self.due = self._checks.want(wanted, [one for one in able if one not in astray], now)

        catalog = next_catalog(self._stored.catalog, self._adapters, servers, self._access, now, checkers)
        stored, secret = secrets.Stored(catalog, pins), self._secret
        if secret is None or catalog is not self._stored.catalog or pins != self._stored.pins:
            secret = secrets.catalog_secret(deployment, stored)
        # The Secret comes first: no pod may know of an adapter that its successor would not.
        await self._owned.apply(secret)
        self._stored, self._secret = stored, secret
        self._fleet.publish(catalog)
        self._delivery.observe(catalog, servers)
        for stray in astray:
            await self._context.kube.delete(kinds.POD, stray.body)

    async def report(
        self, deployment: InferenceDeployment, outage: Cause | None, blocked: Cause | None, now: float
    ) -> None:
        around = Surroundings(
            access=self._access,
            outage=outage,
            unpublished=blocked,
            ready=[one for one in self._fleet.servers if one.ready],
            holders=holders(self._fleet.servers),
            entries={entry.name: entry for entry in self._stored.catalog.adapters},
            arrivals=self._delivery.arrivals,
            claim_faults=await self._claim_faults(deployment.spec.most_replicas, now),
        )
        self.due = min(self.due, self._roster.report(self._adapters, around, now))

    def _choose(self, deployment: InferenceDeployment, base: str | None, now: float) -> None:
        members = self._roster.read(now)
        access = self._read_access(deployment, members)
        steady = (access, base) == (self._access, self._base)
        self._access, self._base = access, base
        conflicts = name_conflicts((member.adapter for member in members), deployment.base_names)
        self._adapters = []
        for member in members:
            adapter, uid = member.adapter, member.adapter.metadata.uid
            if conflict := conflicts.get(adapter.metadata.name):
                revisions = withheld(adapter, member.stable, member.canary, conflict)
            elif steady and member.settled:
                revisions = member.settled
            else:
                known = Knowledge(
                    member.stable, member.canary, self._checks.passed(uid), self._checks.refusals(uid)
                )
                revisions = choose(adapter, known, access, base)
            if revisions is not member.settled:
                member.take(revisions)
            self._adapters.append(revisions)

    def _read_access(self, deployment: InferenceDeployment, members: list[Member]) -> Access:
        named = {member.adapter.secret_name for member in members}
        named |= {one.secret_name for member in members for one in (member.stable, member.canary) if one}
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
