"""How pods share one ledger, with neither the operator nor a gateway.

The oldest pod is the leader, and keeps the ledger. The others send it their claims, and get a copy of its
books. When it drains or stops answering, they go to the next oldest, which goes on from its copy.
Each pod keeps asking the addresses that it knows for an older pod, so groups that were cut off join again.

    POST /admin/ledger   Exchange -> Reply
"""

import asyncio
import contextlib
import logging
import random
import time
import uuid
from collections.abc import Sequence

import aiohttp
import msgspec

from lorakeet.api.tenants.ledger import Account, Book, Claim, Grant, Ledger
from lorakeet.common.admin_token import AdminToken

logger = logging.getLogger(__name__)

RENEW_SECONDS = 0.1
"""Between claims, while a tenant with limits is active."""
HEARTBEAT_SECONDS = 1.0
TIMEOUT_SECONDS = 3.0
"""An overloaded leader must not be taken for dead: two ledgers would each allow the whole limit."""
_TICKS = 12
_DISCOVERY_SECONDS = 0.5
_LOST_SECONDS = 10.0
_RESIGNED_SECONDS = 1e6
_PAUSE_SECONDS = 0.002
"""Between exchanges, however many requests ask for one."""


class Member(msgspec.Struct, order=True):
    started_at: float
    id: str
    url: str = ""
    """Empty until it has been called, and so has seen its own address."""

    def is_older_than(self, other: "Member") -> bool:
        return (self.started_at, self.id) < (other.started_at, other.id)


class Exchange(msgspec.Struct):
    sender: Member | None = None
    """None only asks who answers."""
    claims: dict[str, Claim] = {}
    wants_books: bool = False


class Reply(msgspec.Struct):
    sender: Member
    leader_url: str
    followers: list[Member] = []
    grants: dict[str, Grant] = {}
    books: dict[str, Book] | None = None


class Peers:
    def __init__(self, token: AdminToken | None = None, urls: Sequence[str] = ()) -> None:
        self._token, self._given_urls = token, urls
        self._me = self._leader = Member(time.time(), uuid.uuid4().hex)
        self._ledger = Ledger()
        self._followers: dict[str, tuple[Member, float]] = {}
        """Of this pod, with when each was last heard."""
        self._successors: list[Member] = []
        """The followers of this pod's leader, oldest first."""
        self._enabled = False
        self._urls = set(urls)
        self._asked: set[str] = set()
        self._hints: dict[str, str] = {}
        """Addresses that are asked in every round of discovery, by where they came from."""
        self._lost = "", 0.0
        """The last leader that did not answer, and when. It may only have stalled."""
        self._active: set[Account] = set()
        self._due, self._urls_changed = asyncio.Event(), asyncio.Event()
        self._waiters: list[asyncio.Future[None]] = []

    @property
    def count(self) -> int:
        """The pods that share this pod's ledger, itself included."""
        return 1 + len(self._followers if self._leader is self._me else self._successors)

    def enable(self, enabled: bool, service_url: str) -> None:
        """Pods call each other only while some tenant has limits."""
        self._enabled, self._hints["service"] = enabled, service_url
        if not enabled:
            self._asked = set()
        self._urls_changed.set()

    def set_urls(self, urls: Sequence[str]) -> None:
        self._urls = {*self._given_urls, *urls}
        self._urls_changed.set()

    def introduce(self, own_url: str, other_url: str) -> None:
        """A gateway's probe names some other pod."""
        self._me.url, self._hints["gateway"] = own_url, other_url

    def resign(self) -> None:
        """Makes this pod the youngest, so that the ledger has moved before its address stops answering."""
        self._me.started_at = time.time() + _RESIGNED_SECONDS
        heirs = sorted(member for member, _ in self._followers.values() if member.url)
        if self._leader is self._me and heirs and heirs[0].is_older_than(self._me):
            self._successors = heirs
            self._follow(heirs[0])

    def track(self, account: Account) -> None:
        """Renews the account's lease until it is idle."""
        if account not in self._active:
            self._active.add(account)
            self._due.set()

    def report(self, account: Account) -> None:
        """Tells the ledger of the account now, without waiting for its answer."""
        self.track(account)
        if self._leader is self._me:
            self._settle_here(account)
        else:
            self._due.set()

    async def renew(self, account: Account) -> None:
        """Returns once the account has the answer to a claim that was made after this call."""
        self.report(account)
        if self._leader is not self._me:
            self._waiters.append(waiter := asyncio.get_running_loop().create_future())
            await waiter

    def answer(self, body: bytes, own_url: str) -> bytes:
        exchange, now = msgspec.json.decode(body, type=Exchange), time.monotonic()
        self._me.url = own_url
        reply = Reply(self._me, self._leader.url)
        if sender := exchange.sender:
            self._followers[sender.id] = sender, now
            reply.followers = sorted(member for member, _ in self._followers.values())
            for tenant, claim in exchange.claims.items():
                reply.grants[tenant] = self._ledger.settle(sender.id, tenant, claim, now)
            reply.books = self._ledger.export(now) if exchange.wants_books else None
        return msgspec.json.encode(reply)

    async def run(self) -> None:
        """Runs until it is cancelled."""
        timeout = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
        async with (
            aiohttp.ClientSession() as kept_alive,
            # A Service picks a pod for each connection, not for each request.
            aiohttp.ClientSession(timeout=timeout, connector=aiohttp.TCPConnector(force_close=True)) as fresh,
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(self._keep_renewing(kept_alive))
            tasks.create_task(self._keep_discovering(fresh))

    def _settle_here(self, account: Account) -> None:
        now = time.monotonic()
        claim = account.claim(self.count, now)
        account.receive(claim, self._ledger.settle(self._me.id, account.tenant, claim, now), now)

    async def _keep_renewing(self, session: aiohttp.ClientSession) -> None:
        mirrored_at = 0.0
        while True:
            await _wait(self._due, RENEW_SECONDS if self._active else HEARTBEAT_SECONDS)
            now, waiters, self._waiters = time.monotonic(), self._waiters, []
            self._followers = {
                id: one for id, one in self._followers.items() if now - one[1] < TIMEOUT_SECONDS
            }
            if wants_books := now - mirrored_at >= RENEW_SECONDS:
                mirrored_at = now
            if not self._enabled:
                self._leader = self._me
            while self._leader is not self._me and not await self._settle_there(session, wants_books):
                pass
            if self._leader is self._me:
                for account in self._active:
                    self._settle_here(account)
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)
            self._active = {one for one in self._active if one.is_limited and not one.is_idle()}
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _settle_there(self, session: aiohttp.ClientSession, wants_books: bool) -> bool:
        """If the leader does not answer, moves on to the next and returns False."""
        leader, accounts = self._leader, {account.tenant: account for account in self._active}
        claims = {name: account.claim(self.count, time.monotonic()) for name, account in accounts.items()}
        call = asyncio.create_task(self._call(session, leader.url, Exchange(self._me, claims, wants_books)))
        try:
            for _ in range(_TICKS):  # a stall of this pod's own costs one tick, not the whole timeout
                if (await asyncio.wait([call], timeout=TIMEOUT_SECONDS / _TICKS))[0]:
                    break
            is_silent = not call.done()
        finally:
            call.cancel()
        reply = None if is_silent else call.result()
        if reply and reply.sender.id == leader.id:
            now, self._successors = time.monotonic(), reply.followers
            for tenant, grant in reply.grants.items():
                accounts[tenant].receive(claims[tenant], grant, now)
            if reply.books is not None:
                self._ledger.mirror(reply.books, now)
            if leader.is_older_than(reply.sender):  # it has resigned
                self._replace(leader)
            return True
        if is_silent:  # its requests may still run, so its leases stay
            self._lost = leader.url, time.monotonic()
        else:
            self._ledger.forget(leader.id)
        self._replace(leader)
        return False

    def _replace(self, leader: Member) -> None:
        self._successors = [member for member in self._successors if member.id != leader.id]
        if self._leader is leader:
            older = (member for member in self._successors if member.url and member.is_older_than(self._me))
            self._follow(next(older, self._me))

    async def _keep_discovering(self, session: aiohttp.ClientSession) -> None:
        async def ask(url: str, follow_up: bool = True) -> None:
            """Only a pod that has just answered is followed, so that a dead leader is not passed around."""
            if reply := await self._call(session, url, Exchange()):
                if reply.sender.is_older_than(self._leader):
                    self._follow(reply.sender)
                if follow_up and reply.leader_url not in (url, self._leader.url, ""):
                    await ask(reply.leader_url, follow_up=False)

        while True:
            await _wait(self._urls_changed, _DISCOVERY_SECONDS)
            if self._enabled and self._token:
                urls = self._urls - self._asked or random.sample(sorted(self._urls), min(1, len(self._urls)))
                self._asked = self._urls
                lost = self._lost[0] if time.monotonic() - self._lost[1] < _LOST_SECONDS else ""
                await asyncio.gather(*map(ask, {*urls, *self._hints.values(), lost} - {""}))

    def _follow(self, leader: Member) -> None:
        self._leader = leader
        self._due.set()
        logger.info(
            "Tenants' limits are now counted by %s", "this server" if leader is self._me else leader.url
        )

    async def _call(self, session: aiohttp.ClientSession, url: str, exchange: Exchange) -> Reply | None:
        assert self._token
        try:
            async with session.post(
                f"{url}/admin/ledger",
                data=msgspec.json.encode(exchange),
                headers=self._token.headers(),
                allow_redirects=False,
                raise_for_status=True,
            ) as response:
                return msgspec.json.decode(await response.read(), type=Reply)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, ValueError):
            return None


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()
