"""Tenants' limits as a request meets them: its place, its tokens, the 429, and OpenAI's headers."""

import asyncio
import itertools
import math
import time
from collections.abc import Sequence
from typing import Literal

from lorakeet.api.errors import ApiError
from lorakeet.api.tenants.ledger import Account
from lorakeet.api.tenants.peers import Peers
from lorakeet.common.tenants import Tenancy

Limit = Literal["concurrent_requests", "tokens_per_minute"]

RESERVED_OUTPUT_TOKENS = 1024
"""The most that is set aside for one sequence's answer. `max_tokens` is often far more than it will use."""
_RETRIES = 12
"""While other pods give up their spare, or report a request that has ended."""
_RETRY_SECONDS = 0.02


class OverLimitError(ApiError):
    def __init__(self, limit: Limit, message: str, retry_seconds: float | None) -> None:
        """With no `retry_seconds`, waiting will not help."""
        super().__init__(message, status=429, code="rate_limit_exceeded")
        self.limit = limit
        self.headers = {"Retry-After": str(max(1, math.ceil(60 if retry_seconds is None else retry_seconds)))}
        if retry_seconds is None:
            self.headers["x-should-retry"] = "false"


class Quotas:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self._accounts: dict[str, Account] = {}

    def apply(self, tenancy: Tenancy | None) -> None:
        limits = {tenant.name: tenant.limits for tenant in tenancy.tenants} if tenancy else {}
        for name, wanted in limits.items():
            account = self._accounts.setdefault(name, Account(name, wanted))
            if account.limits != wanted:
                account.set_limits(wanted)
                self.peers.report(account)
        limited = any(self._accounts[name].is_limited for name in limits)
        self.peers.enable(limited, tenancy.discovery_url if tenancy else "")

    def permit(self, tenant: str) -> "Permit":
        return Permit(self._accounts[tenant], self.peers)


class Permit:
    """What one request takes of its tenant's limits."""

    def __init__(self, account: Account, peers: Peers) -> None:
        self._account, self._peers = account, peers
        self._entered = False
        self._prompt = 0
        self._unused = 0
        """Tokens that were set aside for the answer, and have not been generated."""

    async def enter(self) -> None:
        """Takes a place. A tenant with no tokens left is refused here, before any work is done for it."""
        account = self._account
        if account.is_limited:
            account.used_at = time.monotonic()
            self._peers.track(account)
            if not (account.has_slot() and account.has_credit(1)):
                await self._wait(places=1, tokens=1, reserved=1)
        account.running += 1
        self._entered = True

    async def reserve(self, prompt_tokens: int, max_tokens: Sequence[int]) -> None:
        """The prompt must fit in what is left. The answer may leave a debt for later requests."""
        account = self._account
        if account.tokens_per_minute is None:
            return
        output = sum(min(most, RESERVED_OUTPUT_TOKENS) for most in max_tokens)
        if not account.has_credit(prompt_tokens):
            await self._wait(places=0, tokens=prompt_tokens, reserved=prompt_tokens + output)
        account.spend(prompt_tokens + output)
        self._prompt, self._unused = prompt_tokens, output

    def generated(self, tokens: int) -> None:
        if self._unused >= tokens:
            self._unused -= tokens
        else:
            self._account.spend(tokens)

    def leave(self) -> None:
        """Gives back the place, and the tokens that the answer did not use."""
        if self._entered:
            account, self._entered = self._account, False
            account.running -= 1
            account.spend(-self._unused)
            given_back, self._unused = self._unused, 0
            if account.is_limited and account.is_urgent(given_back, time.monotonic()):
                self._peers.report(account)  # the caller's next request may go to another pod

    def refund_prompt(self) -> None:
        if self._prompt:
            self._account.spend(-self._prompt)
            self._prompt = 0
            self._peers.report(self._account)

    def headers(self) -> list[tuple[bytes, bytes]]:
        account, headers = self._account, []
        if account.max_requests is not None:
            free = account.free_requests()
            headers += _headers(b"requests", account.max_requests, free, 0 if free else 1)
        if (capacity := account.tokens_per_minute) is not None:
            level = account.level(time.monotonic())
            headers += _headers(
                b"tokens", capacity, max(0, int(level)), _seconds_for(capacity - level, capacity)
            )
        return headers

    async def _wait(self, places: int, tokens: int, reserved: int) -> None:
        """Returns when the lease has the `places` and the `tokens`. Raises if the tenant's limits do not."""
        account = self._account
        if (
            places
            and account.max_requests is not None
            and account.running + account.waiting >= account.max_requests
        ):
            raise self._too_many_requests()
        account.waiting += places
        account.wanted_tokens += reserved
        try:
            for attempt in itertools.count():
                await self._peers.renew(account)
                has_place, now = not places or account.has_slot(), time.monotonic()
                if has_place and account.has_credit(tokens):
                    return
                is_empty = account.tokens_per_minute is not None and account.level(now) < tokens
                if self._peers.count == 1 or attempt >= (1 if is_empty else _RETRIES):
                    raise (
                        self._too_many_tokens(tokens, now)
                        if has_place or is_empty
                        else self._too_many_requests()
                    )
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            account.waiting -= places
            account.wanted_tokens -= reserved

    def _too_many_requests(self) -> OverLimitError:
        account = self._account
        message = f"tenant {account.tenant} is at its limit of {account.max_requests:,} concurrent requests"
        return OverLimitError("concurrent_requests", message, 1 if account.max_requests else None)

    def _too_many_tokens(self, tokens: int, now: float) -> OverLimitError:
        account, capacity = self._account, self._account.tokens_per_minute or 0
        limit = f"limit of {capacity:,} tokens a minute"
        if tokens > capacity > 0:
            message = f"the prompt has {tokens:,} tokens, over tenant {account.tenant}'s {limit}. Shorten it"
            return OverLimitError("tokens_per_minute", message, None)
        seconds = _seconds_for(account.shortfall(tokens, now), capacity) if capacity else None
        return OverLimitError("tokens_per_minute", f"tenant {account.tenant} is at its {limit}", seconds)


def _seconds_for(tokens: float, tokens_per_minute: int) -> float:
    return 60 * tokens / tokens_per_minute if tokens_per_minute else 0


def _headers(kind: bytes, limit: int, remaining: int, reset_seconds: float) -> list[tuple[bytes, bytes]]:
    """OpenAI writes durations as Go does: 0s, 1.5s, 6m0s."""
    minutes, milliseconds = divmod(math.ceil(1000 * reset_seconds), 60_000)
    reset = (b"%dm" % minutes if minutes else b"") + b"%gs" % (milliseconds / 1000)
    return [
        (b"x-ratelimit-limit-" + kind, b"%d" % limit),
        (b"x-ratelimit-remaining-" + kind, b"%d" % remaining),
        (b"x-ratelimit-reset-" + kind, reset),
    ]
