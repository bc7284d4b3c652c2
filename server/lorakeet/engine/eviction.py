"""Chooses the adapters that leave a tier of memory, fairly among tenants. Importing this loads no torch.

The tenant that holds the most gives way first. Nothing is reserved, so a lone tenant fills the tier, but one
that cycles through many adapters evicts its own as soon as it holds more than the others.
"""

from collections import Counter, defaultdict, deque
from typing import Protocol, TypeVar


class Resident(Protocol):
    @property
    def tenant(self) -> str: ...
    @property
    def units(self) -> int: ...


R = TypeVar("R", bound=Resident)


def choose_victims(
    incoming: R, missing: int, resident: list[R], evictable: list[R], may_wait: bool
) -> list[R]:
    """Adapters that free `missing` units, or none if that cannot be done yet.

    `evictable` are those of `resident` that may go now, in the order in which they should. With `may_wait`, a
    tenant that has some which cannot go yet waits for those, rather than take from one that holds less.
    """
    held = Counter({incoming.tenant: incoming.units})
    for adapter in resident:
        held[adapter.tenant] += adapter.units
    queues: dict[str, deque[R]] = defaultdict(deque)
    for adapter in evictable:
        queues[adapter.tenant].append(adapter)
    victims = []
    while missing > 0:
        if not queues:
            return []
        # A tenant's last adapter goes only when no tenant can spare one. Ties follow `evictable`'s order.
        tenant = max(queues, key=lambda name: (held[name] > queues[name][0].units, held[name]))
        has_busy_adapters = incoming.tenant not in queues and held[incoming.tenant] > incoming.units
        is_smaller = held[tenant] < held[incoming.tenant] or held[tenant] == queues[tenant][0].units
        if may_wait and has_busy_adapters and is_smaller:
            return []
        victims.append(victim := queues[tenant].popleft())
        held[tenant] -= victim.units
        missing -= victim.units
        if not queues[tenant]:
            del queues[tenant]
    return victims
