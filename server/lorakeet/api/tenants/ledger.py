"""The arithmetic of limits that several pods share. No I/O and no clock.

One pod keeps the `Ledger`: for each tenant a token bucket, and what it has leased to each pod. Every pod has
an `Account` for each tenant, and admits requests from its lease without asking. A pod asks for what it needs
and a little spare, which shrinks to nothing as the tenant nears its limit. Leases never add up to more than
the limit.
"""

from msgspec import Struct

from lorakeet.common.tenants import Limits

LEASE_SECONDS = 10.0
"""A pod that has not renewed its lease for this long is taken for dead."""
SPARE_SECONDS = 2.0
"""A pod keeps a spare for this long after a tenant's last request."""
_SPARE_SHARE = 0.25
"""Of what is free, divided among the pods."""


class Claim(Struct, array_like=True):
    """What one pod asks for one tenant. It replaces the pod's last claim."""

    max_requests: int | None
    tokens_per_minute: int | None
    running: int
    waiting: int
    slots: int
    """The concurrent requests that it wants, those that run included."""
    credit: float
    """The tokens that it wants."""
    spent: float
    """Tokens since its last claim. Negative if more was given back than taken."""


class Grant(Struct, array_like=True):
    slots: int
    credit: float
    requests_elsewhere: int
    """Those that run or wait on other pods."""
    level: float
    """The tokens in the bucket, leased ones included. Negative is a debt."""


class Lease(Struct, array_like=True):
    requests: int
    slots: int
    credit: float
    renewed_at: float


class Book(Struct, array_like=True):
    """One tenant's page of the ledger."""

    tokens_per_minute: int | None
    level: float
    at: float
    leases: dict[str, Lease] = {}

    def advance(self, now: float) -> None:
        self.level, self.at = _refilled(self.level, self.tokens_per_minute or 0, now - self.at), now
        self.leases = {pod: one for pod, one in self.leases.items() if now - one.renewed_at < LEASE_SECONDS}


def _refilled(level: float, tokens_per_minute: int, seconds: float) -> float:
    return min(tokens_per_minute, level + tokens_per_minute * seconds / 60)


class Ledger:
    def __init__(self) -> None:
        self._books: dict[str, Book] = {}

    def settle(self, pod: str, tenant: str, claim: Claim, now: float) -> Grant:
        capacity = claim.tokens_per_minute or 0
        book = self._books.get(tenant) or self._books.setdefault(tenant, Book(None, 0, now))
        book.advance(now)
        # A changed limit keeps what was used, so raising it frees the difference at once.
        book.level += capacity - (book.tokens_per_minute or 0)
        book.level = min(capacity, book.level - claim.spent) if capacity else 0
        if claim.tokens_per_minute != book.tokens_per_minute:
            book.tokens_per_minute, book.level = claim.tokens_per_minute, max(book.level, -capacity)
        book.leases.pop(pod, None)
        others = book.leases.values()
        free_slots = (claim.max_requests or 0) - sum(lease.slots for lease in others)
        grant = Grant(
            slots=max(claim.running, min(claim.slots, free_slots)),
            credit=max(0, min(claim.credit, book.level - sum(lease.credit for lease in others))),
            requests_elsewhere=sum(lease.requests for lease in others),
            level=book.level,
        )
        if claim.waiting or grant.slots or grant.credit:
            book.leases[pod] = Lease(claim.running + claim.waiting, grant.slots, grant.credit, now)
        return grant

    def forget(self, pod: str) -> None:
        for book in self._books.values():
            book.leases.pop(pod, None)

    def export(self, now: float) -> dict[str, Book]:
        """Drops the books that say nothing, and returns the rest."""
        for book in self._books.values():
            book.advance(now)
        self._books = {
            tenant: book
            for tenant, book in self._books.items()
            if book.leases or book.level < (book.tokens_per_minute or 0)
        }
        return self._books

    def mirror(self, books: dict[str, Book], now: float) -> None:
        """Takes another pod's export, in order to go on from it if that pod ends. Its clock is not ours."""
        for book in books.values():
            for lease in book.leases.values():
                lease.renewed_at += now - book.at
            book.at = now
        self._books = books


class Account:
    """One tenant on one pod."""

    def __init__(self, tenant: str, limits: Limits) -> None:
        self.tenant = tenant
        self.running = self.waiting = 0
        self.wanted_tokens = 0
        """By the requests that wait."""
        self.used_at = -SPARE_SECONDS
        self.set_limits(limits)
        self._spent = 0.0
        self._elsewhere = 0

    def set_limits(self, limits: Limits) -> None:
        self.limits = limits
        self.max_requests, self.tokens_per_minute = limits.concurrent_requests, limits.tokens_per_minute
        self.is_limited = limits != Limits()
        self._slots, self._credit = 0, 0.0
        self._level, self._level_at = float(self.tokens_per_minute or 0), 0.0

    def has_slot(self) -> bool:
        return self.max_requests is None or self.running < self._slots

    def has_credit(self, tokens: int) -> bool:
        return self.tokens_per_minute is None or tokens <= self._credit

    def spend(self, tokens: float) -> None:
        if self.tokens_per_minute is not None:
            self._credit -= tokens
            self._spent += tokens

    def free_requests(self) -> int:
        """In the whole deployment, as far as this pod knows. So is `level`."""
        return max(0, (self.max_requests or 0) - self._elsewhere - self.running)

    def level(self, now: float) -> float:
        capacity = self.tokens_per_minute or 0
        return min(capacity, _refilled(self._level, capacity, now - self._level_at) - self._spent)

    def shortfall(self, tokens: int, now: float) -> float:
        """After a claim for them. Other pods' leases count as used, since their use is reported late."""
        return tokens - min(self.level(now), self._credit)

    def is_urgent(self, tokens: int, now: float) -> bool:
        """Whether another pod may soon need the place and the tokens that a request has given back."""
        capacity = self.tokens_per_minute
        if capacity is not None and (self.level(now) < capacity / 2 or tokens > capacity / 100):
            return True
        return self.max_requests is not None and self.free_requests() <= self.max_requests / 2 + 1

    def is_idle(self) -> bool:
        """Whether it has nothing to tell the ledger."""
        return not (self.running or self.waiting or self._slots or self._credit or self._spent)

    def claim(self, pods: int, now: float) -> Claim:
        """What it no longer asks for is given up at once, since the ledger may lease it to another pod."""
        share = _SPARE_SHARE / pods if now - self.used_at < SPARE_SECONDS else 0
        spare_slots = int(share * max(0, self.free_requests() - self.waiting))
        spare_credit = share * max(0, self.level(now) - self.wanted_tokens)
        claim = Claim(
            max_requests=self.max_requests,
            tokens_per_minute=self.tokens_per_minute,
            running=self.running,
            waiting=self.waiting,
            slots=self.running + self.waiting + spare_slots,
            credit=self.wanted_tokens + spare_credit,
            spent=self._spent,
        )
        self._slots, self._credit = min(self._slots, claim.slots), min(self._credit, claim.credit)
        return claim

    def receive(self, claim: Claim, grant: Grant, now: float) -> None:
        """If a claim gets no grant, the next one reports its tokens again."""
        self._spent -= claim.spent
        if (claim.max_requests, claim.tokens_per_minute) == (self.max_requests, self.tokens_per_minute):
            self._slots, self._credit = grant.slots, grant.credit - self._spent
            self._elsewhere, self._level, self._level_at = grant.requests_elsewhere, grant.level, now
