"""The catalog that a deployment's pods should have."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from lorakeet.common.catalog import Catalog, Entry, Pin, Version
from lorakeet.common.tenants import Tenancy
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.placement import PlacementRequest, place
from lorakeet_operator.plan.pods import ServerPod, revisions_in_memory
from lorakeet_operator.plan.revisions import Revisions
from lorakeet_operator.resources.adapter import CheckedRevision

MAX_BYTES = 1000 * 1024
"""Compressed. A Secret holds 1 MiB, and the base model's pins are in it too."""
MAX_ADAPTERS = 10_000
NOT_READY_GRACE_SECONDS = 60
"""How long a pod that is not ready keeps its share of the warm adapters."""

FULL = Cause(
    "CatalogFull",
    f"A deployment's catalog holds at most {MAX_ADAPTERS} adapters and {MAX_BYTES // 1024} KiB, compressed, "
    "and older adapters fill it. Delete some, or use a second InferenceDeployment.",
)


@dataclass(frozen=True)
class Bases:
    """What a change of base adds to a catalog.

    `Catalog.adapters` is always for the newest base, so a new pod needs nothing special. Pods of an older one
    find in `by_base` the entries that differ for them.
    """

    old: str = ""
    """The revision of the base that is being changed from."""
    successors: Mapping[str, list[CheckedRevision]] = field(default_factory=dict)
    """By name: what new pods are to serve in place of what old pods do."""
    draining: Collection[str] = ()
    """Revisions of earlier bases, whose last pods have yet to end."""


NO_CHANGE = Bases()


def pods_by_revision(servers: list[ServerPod]) -> dict[str, list[str]]:
    """The ready pods that have each revision in memory."""
    found = defaultdict(list)
    for server in servers:
        if server.ready and server.report:
            for revision in revisions_in_memory(server.report):
                found[revision].append(server.name)
    return dict(found)


def next_catalog(
    last: Catalog,
    adapters: Sequence[Revisions],
    servers: list[ServerPod],
    now: float,
    *,
    checked_by: Mapping[str, str] | None = None,
    tenancy: Tenancy | None = None,
    bases: Bases = NO_CHANGE,
    max_bytes: int = MAX_BYTES,
) -> Catalog:
    """Builds the catalog. Returns the object `last` itself if nothing has changed.

    `adapters` are sorted oldest first. If the catalog is full, the newest of its largest tenant are left out.
    `checked_by` maps a revision to the pod that just checked it, and so has it in memory before its next
    report says so.
    """
    served = [one for one in adapters if one.served]
    served = (_in_fair_order(served) if tenancy else served)[:MAX_ADAPTERS]
    held = {revision: [pod] for revision, pod in (checked_by or {}).items()} | pods_by_revision(servers)
    warm = _place_warm(last, served, servers, held, now)
    known = {entry.name: entry for entry in last.adapters}
    entries = [_entry(one, bases.successors.get(one.name, one.served), warm, known) for one in served]
    peers = sorted(url for server in servers if (url := server.url()))
    reported = max((server.catalog_number for server in servers), default=0)

    def catalog_of_first(count: int) -> Catalog:
        kept = sorted(entries[:count], key=lambda entry: entry.name)
        secrets = {key: value for one in served[:count] for key, value in one.secrets.items()}
        for one in served[:count] if bases.successors else ():
            secrets |= one.access.catalog_secrets(bases.successors.get(one.name, ()))
        return Catalog(
            number=last.number,
            adapters=kept,
            by_base=_by_base(last, served[:count], bases, warm),
            secrets=dict(sorted(secrets.items())),
            peers=peers,
            tenancy=tenancy,
        )

    count = len(entries)
    if (catalog := catalog_of_first(count)) != last and len(catalog.encode()) > max_bytes:
        count = bisect.bisect(range(count), max_bytes, key=lambda n: len(catalog_of_first(n).encode())) - 1
        catalog = catalog_of_first(max(0, count))
    if catalog == last and 0 < last.number >= reported:
        return last
    # Using the clock keeps the number increasing even if the Secret was lost and no pod has reported.
    return catalog.model_copy(update={"number": max(last.number + 1, reported + 1, int(now * 1000))})


def _by_base(
    last: Catalog, served: list[Revisions], bases: Bases, warm: Mapping[str, list[str]]
) -> dict[str, list[Entry]]:
    found = {bases.old: [_entry(one, one.served, warm, {}) for one in served if one.name in bases.successors]}
    for revision in last.by_base.keys() & bases.draining:
        earlier = {entry.name: entry for entry in last.by_base[revision]}
        found[revision] = [
            entry.model_copy(update={"shared_with": one.adapter.spec.shared_with})
            for one in served
            if (entry := earlier.get(one.name)) and entry.tenant == one.access.tenant_name
        ]
    return {revision: entries for revision, entries in sorted(found.items()) if entries}


def _in_fair_order(served: list[Revisions]) -> list[Revisions]:
    """Tenants take turns by the bytes of their entries, so that none crowds another out of the catalog, or
    out of the pods' room for warm adapters.
    """
    taken, counted, ranks = Counter[str](), set[str](), []
    for one in served:
        tenant = one.access.tenant_name
        taken[tenant] += one.catalog_bytes
        for key in one.secrets.keys() - counted:
            taken[tenant] += sum(map(len, one.secrets[key].values()))
            counted.add(key)
        ranks.append(taken[tenant])
    return [served[index] for index in sorted(range(len(served)), key=ranks.__getitem__)]


def _place_warm(
    last: Catalog,
    served: list[Revisions],
    servers: list[ServerPod],
    held: Mapping[str, list[str]],
    now: float,
) -> dict[str, list[str]]:
    placed_on = {entry.name: entry.warm_on for entry in last.adapters}
    requests = [
        PlacementRequest(
            name=one.name,
            size=sum(checked.size_bytes for checked in one.served),
            copies=one.adapter.spec.warm_replicas,
            placed_on=placed_on.get(one.name, ()),
            held_on=held.get(one.served[0].revision, ()),
        )
        for one in served
    ]
    budgets = {
        server.name: server.report.host_budget_bytes
        for server in servers
        if server.ready and server.reachable and server.report
    }
    live = {
        one.name for one in servers if not one.terminating and one.unready_for(now) < NOT_READY_GRACE_SECONDS
    }
    return place(requests, budgets, live - budgets.keys())


def _entry(
    revisions: Revisions,
    versions: list[CheckedRevision],
    warm: Mapping[str, list[str]],
    known: Mapping[str, Entry],
) -> Entry:
    """Reuses the previous Entry if it is unchanged. Rebuilding thousands would dominate a reconcile."""
    name, access, spec = revisions.name, revisions.access, revisions.adapter.spec
    wanted = [(one.source, one.revision, one.locator, access.secret_key(one.secret_name)) for one in versions]
    percent = spec.canary.percent if spec.canary and len(wanted) > 1 else 0
    if (
        (old := known.get(name))
        and (old.canary_percent, old.warm_on) == (percent, warm[name])
        and (old.tenant, old.shared_with) == (access.tenant_name, spec.shared_with)
        and [(one.source, one.pin.revision, one.pin.locator, one.secret) for one in old.versions] == wanted
    ):
        return old
    stable, *second = (
        Version(source=source, pin=Pin(revision=revision, locator=locator), secret=secret)
        for source, revision, locator, secret in wanted
    )
    return Entry(
        name=name,
        stable=stable,
        canary=second[0] if second else None,
        canary_percent=percent,
        warm_on=warm[name],
        tenant=access.tenant_name,
        shared_with=spec.shared_with,
    )
