"""Whether every pod that takes requests knows what a name means now."""

from collections.abc import Iterable
from dataclasses import dataclass

from lorakeet.common.catalog import Catalog, Entry
from lorakeet_operator.plan.conditions import holds
from lorakeet_operator.plan.pods import Server
from lorakeet_operator.resources.adapter import LoRAAdapter


@dataclass
class Propagation:
    entry: Entry
    since: int
    """The number of the first catalog that gave the name the meaning of `entry`."""
    named: bool = False
    """Every ready pod has known the name, in this meaning or an earlier one."""
    current: bool = False


class PropagationTracker:
    """An arrival stands once it has been seen: later pods start from the stored catalog, which has it."""

    def __init__(self, stored: Catalog, adapters: Iterable[LoRAAdapter]) -> None:
        """Takes from statuses what the previous operator had seen arrive."""
        serving = {
            one.status.served_name: one.status for one in adapters if holds(one.status.conditions, "Serving")
        }
        self.propagations: dict[str, Propagation] = {}
        for entry in stored.adapters:
            status = serving.get(entry.name)
            reported = [one.revision for one in (status.stable, status.canary) if one] if status else []
            current = reported == entry.revisions
            self.propagations[entry.name] = Propagation(entry, stored.number, status is not None, current)

    def observe(self, catalog: Catalog, servers: list[Server]) -> None:
        numbers = [(one.report and one.report.catalog_number) or 0 for one in servers if one.ready]
        slowest = min(numbers, default=catalog.number)
        propagations = {}
        for entry in catalog.adapters:
            propagation = self.propagations.get(entry.name)
            if propagation is None or (
                propagation.entry is not entry and _meaning(propagation.entry) != _meaning(entry)
            ):
                propagation = Propagation(
                    entry, catalog.number, named=bool(propagation and propagation.named)
                )
            if slowest >= propagation.since:
                propagation.named = propagation.current = True
            propagations[entry.name] = propagation
        self.propagations = propagations


def _meaning(entry: Entry) -> tuple[object, ...]:
    return (entry.canary_percent, *entry.revisions)
