"""Admission control: what requests may hold in the server, shared fairly among flows.

A flow is a tenant, or else an adapter, by its served name, or the base model. There are three budgets:
sequences, prompt tokens, and memory for bodies and answers. When one runs out, the flow that holds most of
it, for its weight, gets the 429.
"""

import itertools
from collections.abc import Callable

from lorakeet.api import limits
from lorakeet.api.errors import ApiError
from lorakeet.api.metrics.exposition import single

Flow = str | None
"""As `Call.flow` names it, or None for a body that is no tenant's and has not been parsed yet."""

_STARTED_DISCOUNT = 4
"""An answer in progress is dropped only if it is this many times the size of any request that still waits."""

_arrivals = itertools.count()


class Ticket:
    """One request's holdings."""

    def __init__(
        self, flow: Flow, on_evict: Callable[[], None], priority: int = 0, weight: float = 1.0
    ) -> None:
        self.flow = flow
        self.weight = weight
        self.order = priority, next(_arrivals)
        """Within a flow, the greatest is evicted from the queue first."""
        self.started = False
        """The engine has begun to answer, so the request can no longer lose its place in the queue."""
        self.eviction: ApiError | None = None
        """The response, if it has been evicted."""
        self._on_evict = on_evict
        self._budgets: set[Budget] = set()

    def hold(self, budget: "Budget", amount: int) -> None:
        self._budgets.add(budget)
        budget.set(self, amount)

    def evict(self, error: ApiError) -> None:
        self.release()
        self.eviction = self.eviction or error
        self._on_evict()

    def release(self) -> None:
        while self._budgets:
            self._budgets.pop().set(self, 0)


class Budget:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._flows: dict[Flow, int] = {}
        self._weights: dict[Flow, float] = {}
        self._tickets: dict[Flow, dict[Ticket, int]] = {}

    def set(self, ticket: Ticket, amount: int) -> None:
        flow = ticket.flow
        tickets = self._tickets.setdefault(flow, {})
        change = amount - tickets.pop(ticket, 0)
        self.used += change
        self._flows[flow] = self._flows.get(flow, 0) + change
        if amount:
            tickets[ticket], self._weights[flow] = amount, ticket.weight
        elif not tickets:
            del self._tickets[flow], self._flows[flow]
            self._weights.pop(flow, None)

    def _share(self, flow: Flow) -> float:
        return self._flows[flow] / self._weights[flow]


class QueueBudget(Budget):
    """For what a request holds from its admission until the engine has finished it."""

    def acquire(self, ticket: Ticket, amount: int) -> None:
        """Raises a 429, unless there is room or the request's flow would still hold less than another.

        In that case it displaces requests of larger flows that have not started. Started ones are never cut
        off: the request is then admitted beyond the capacity, into a reserve of the same size. One flow may
        take half of what is left of the reserve, so some is always left for a smaller one.
        """
        held, excess = self._flows.get(ticket.flow, 0) + amount, self.used + amount - self.capacity
        if excess > 0:
            share = held / ticket.weight
            victims = self._victims(share, excess)
            if victims is None:
                is_smaller = share < max(map(self._share, self._flows), default=0)
                if not (is_smaller and 2 * held <= 2 * self.capacity - self.used):
                    raise _queue_full()
            for victim in victims or ():
                victim.evict(_queue_full())
        ticket.hold(self, amount)

    def _victims(self, share: float, excess: int) -> list[Ticket] | None:
        """Requests that together hold `excess`, from flows whose share is more than `share`."""
        larger = {flow: own for flow in self._flows if (own := self._share(flow)) > share}
        waiting: dict[Flow, list[Ticket]] = {}
        victims = []
        while larger and excess > 0:
            flow = max(larger, key=larger.__getitem__)
            if flow not in waiting:
                waiting[flow] = sorted(
                    (t for t in self._tickets[flow] if not t.started), key=lambda t: t.order
                )
            if waiting[flow] and larger[flow] > share:
                victims.append(victim := waiting[flow].pop())
                larger[flow] -= self._tickets[flow][victim] / self._weights[flow]
                excess -= self._tickets[flow][victim]
            else:
                del larger[flow]
        return victims if excess <= 0 else None


class MemoryBudget(Budget):
    """For bodies, and for answers that have not been sent yet. These grow and shrink."""

    def resize(self, ticket: Ticket, size: int) -> None:
        """Past the capacity, evicts the largest request of the largest flow. That may be this one."""
        if ticket.eviction:
            return
        ticket.hold(self, size)
        while self.used > self.capacity:
            tickets = self._tickets[max(self._flows, key=self._share)]
            message = (
                f"requests and unread answers take more than the limit of {self.capacity >> 20} MiB of the "
                "server's memory, and this is among the largest. Try again shortly, or split it"
            )
            victim = max(tickets, key=lambda each: tickets[each] / (_STARTED_DISCOUNT if each.started else 1))
            victim.evict(ApiError(message, status=429, code="memory_full"))


class Admission:
    def __init__(self, max_sequences: int) -> None:
        """`max_sequences` counts those that run and those that wait."""
        self.sequences = QueueBudget(max_sequences)
        self.prompt_tokens = QueueBudget(limits.QUEUED_PROMPT_TOKENS)
        self.memory = MemoryBudget(limits.HELD_BYTES)

    def text(self) -> str:
        """The gauges, in Prometheus's format."""
        gauges = {
            "lorakeet_admitted_sequences": ("Sequences of requests that wait or run.", self.sequences),
            "lorakeet_admitted_prompt_tokens": ("The prompt tokens of those sequences.", self.prompt_tokens),
            "lorakeet_held_bytes": ("Memory for request bodies and unsent answers.", self.memory),
        }
        return "".join(single(name, "gauge", help, budget.used) for name, (help, budget) in gauges.items())

    def leave_queue(self, ticket: Ticket) -> None:
        """Call this when the engine has finished a request. Its answer may still wait to be read."""
        self.sequences.set(ticket, 0)
        self.prompt_tokens.set(ticket, 0)


def _queue_full() -> ApiError:
    return ApiError("the queue is full; try again shortly", status=429, code="queue_full")
