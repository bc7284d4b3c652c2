"""The catalog that a deployment's pods should have."""

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence

from lorakeet.common.catalog import Catalog, Entry, Pin, Version
from lorakeet_operator.plan.access import Access
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.placement import PlacementRequest, place
from lorakeet_operator.plan.pods import ServerPod, revisions_in_memory
from lorakeet_operator.plan.revisions import Revisions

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
    access: Access,
    now: float,
    checked_by: Mapping[str, str] | None = None,
) -> Catalog:
    """Builds the catalog. Returns the object `last` itself if nothing has changed.

    `adapters` are sorted oldest first; if the catalog is full, the newest are left out. `checked_by` maps a
    revision to the pod that just checked it, and so has it in memory before its next report says so.
    """
    served = [one for one in adapters if one.served][:MAX_ADAPTERS]
    held = {revision: [pod] for revision, pod in (checked_by or {}).items()} | pods_by_revision(servers)
    warm = _place_warm(last, served, servers, held, now)
    known = {entry.name: entry for entry in last.adapters}
    entries = [_entry(one, warm, access, known) for one in served]
    peers = sorted(url for server in servers if (url := server.url()))
    reported = max((server.report.catalog_number or 0 for server in servers if server.report), default=0)

    def catalog_of_first(count: int) -> Catalog:
        kept = sorted(entries[:count], key=lambda entry: entry.name)
        used = {version.secret for entry in kept for version in entry.versions if version.secret}
        secrets = {name: access.credentials(name) for name in sorted(used)}
        return Catalog(number=last.number, adapters=kept, secrets=secrets, peers=peers)

    count = len(entries)
    if (catalog := catalog_of_first(count)) != last and len(catalog.encode()) > MAX_BYTES:
        count = bisect.bisect(range(count), MAX_BYTES, key=lambda n: len(catalog_of_first(n).encode())) - 1
        catalog = catalog_of_first(count)
    if catalog == last and 0 < last.number >= reported:
        return last
    # Using the clock keeps the number increasing even if the Secret was lost and no pod has reported.
    return catalog.model_copy(update={"number": max(last.number + 1, reported + 1, int(now * 1000))})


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
            name=one.adapter.served_name,
            size=sum(checked.size_bytes for checked in one.served),
            copies=one.adapter.spec.warm_replicas,
            placed_on=placed_on.get(one.adapter.served_name, ()),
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
    revisions: Revisions, warm: Mapping[str, list[str]], access: Access, known: Mapping[str, Entry]
) -> Entry:
    """Reuses the previous Entry if it is unchanged. Rebuilding thousands would dominate a reconcile."""
    name, canary = revisions.adapter.served_name, revisions.adapter.spec.canary
    wanted = [
        (
            one.source,
            one.revision,
            one.locator,
            one.secret_name if access.credentials(one.secret_name) else None,
        )
        for one in revisions.served
    ]
    percent = canary.percent if canary and len(wanted) > 1 else 0
    if (
        (old := known.get(name))
        and (old.canary_percent, old.warm_on) == (percent, warm[name])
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
    )
