"""Tracks whether each catalog entry has reached every ready pod."""

from collections.abc import Iterable
from dataclasses import dataclass

from lorakeet.common.catalog import Entry
from lorakeet_operator.plan.conditions import is_condition_true
from lorakeet_operator.plan.pods import ServerPod
from lorakeet_operator.resources.adapter import LoRAAdapter


@dataclass
class Propagation:
    entry: Entry
    since: int
    """The number of the first catalog that had this entry's callers, revisions and canary share."""
    name_known: bool = False
    """Every ready pod serves the name, though maybe with earlier revisions."""
    up_to_date: bool = False
    """Every ready pod has received catalog `since` or a later one."""


class PropagationTracker:
    """An entry stays propagated once all ready pods have it: new pods start from the stored catalog."""

    def __init__(self, number: int, entries: Iterable[Entry], adapters: Iterable[LoRAAdapter]) -> None:
        """Recovers from the adapters' statuses what had propagated before the operator restarted."""
        serving = {
            one.status.served_name: one.status
            for one in adapters
            if is_condition_true(one.status.conditions, "Serving")
        }
        self.propagations: dict[str, Propagation] = {}
        for entry in entries:
            status = serving.get(entry.name)
            reported = [one.revision for one in (status.stable, status.canary) if one] if status else []
            up_to_date = reported == entry.revisions
            self.propagations[entry.name] = Propagation(entry, number, status is not None, up_to_date)

    def observe(self, number: int, entries: Iterable[Entry], servers: list[ServerPod]) -> None:
        numbers = [one.catalog_number for one in servers if one.ready]
        slowest = min(numbers, default=number)
        propagations = {}
        for entry in entries:
            propagation = self.propagations.get(entry.name)
            if propagation is None or (
                propagation.entry is not entry and _routing_of(propagation.entry) != _routing_of(entry)
            ):
                propagation = Propagation(
                    entry, number, name_known=bool(propagation and propagation.name_known)
                )
            if slowest >= propagation.since:
                propagation.name_known = propagation.up_to_date = True
            propagations[entry.name] = propagation
        self.propagations = propagations


def _routing_of(entry: Entry) -> tuple[object, ...]:
    return (entry.tenant, entry.shared_with, entry.canary_percent, *entry.revisions)
