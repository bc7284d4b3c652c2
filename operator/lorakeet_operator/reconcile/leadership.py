"""Leader election among the operator's replicas, with a Lease and the Kubernetes client's own elector."""

import asyncio
import contextlib
import logging
import time
from typing import NoReturn

import aiohttp
from kubernetes.aio.client import ApiClient, V1Lease, V1ObjectMeta
from kubernetes.aio.client.exceptions import ApiException
from kubernetes.aio.leaderelection import electionconfig, leaderelection
from kubernetes.aio.leaderelection.leaderelectionrecord import LeaderElectionRecord
from kubernetes.aio.leaderelection.resourcelock.leaselock import LeaseLock

from lorakeet.common.errors import LorakeetError
from lorakeet_operator.reconcile import metrics

logger = logging.getLogger(__name__)

LEASE_SECONDS = 12
"""Another replica takes a Lease that it has seen unchanged for this long."""
_WRITE_SECONDS = 8
"""The leader starts writes for this long after a renewal began. The rest is for those under way."""
_RENEW_SECONDS = 2
_WAIT_SECONDS = 1
_ATTEMPT_SECONDS = 5


class Leadership:
    """The right to write. Without a Lease, as when the operator is run by hand, it is always held."""

    async def held(self) -> None:
        """Returns once this replica may write. Every write to the API server or a pod comes after it."""

    async def keep(self) -> None:
        """Runs for as long as the replica does."""
        metrics.LEADER.set(1)

    async def release(self) -> None:
        """Lets another replica take over at once."""

    @property
    def is_standing_by(self) -> bool:
        """It has just seen that another replica leads."""
        return False


class _Lock(LeaseLock):
    async def create(self, name: str, namespace: str, election_record: LeaderElectionRecord) -> bool:
        """In kubernetes 37 the inherited one passes an argument that the client refuses."""
        lease = V1Lease(metadata=V1ObjectMeta(name=name), spec=self.update_lease(election_record))
        await self.api_instance.create_namespaced_lease(namespace, lease)
        return True


class LeaseLeadership(Leadership):
    """Takes the elector's steps itself. The elector's own loop ends at the first failed connection, and would
    let a leader that was frozen go on writing for a whole deadline after it woke.
    """

    def __init__(self, api: ApiClient, namespace: str, name: str, identity: str) -> None:
        self._lock = _Lock(name, namespace, identity, api)
        self._elector = leaderelection.LeaderElection(
            electionconfig.Config(
                self._lock, LEASE_SECONDS, _WRITE_SECONDS, _RENEW_SECONDS, self.held, self.held
            )
        )
        self._term: str | None = None
        """When this replica acquired the Lease, as the Lease has it."""
        self._writes_until = self._standby_until = 0.0
        self._renewed = asyncio.Event()

    @property
    def is_standing_by(self) -> bool:
        return time.monotonic() < self._standby_until

    async def held(self) -> None:
        while time.monotonic() >= self._writes_until:
            self._renewed.clear()
            await self._renewed.wait()

    async def keep(self) -> NoReturn:
        """While the API server is down, writes only wait. Once another has led, what this process remembers
        is out of date, so it ends.
        """
        while True:
            started, seen = time.monotonic(), self._lock.lease_reference
            leads = await self._attempt()
            record = self._elector.observed_record or LeaderElectionRecord(None, None, None, None)
            if self._term and (record.holder_identity, record.acquire_time) != (
                self._lock.identity,
                self._term,
            ):
                self._writes_until = 0
                raise LorakeetError(f"the Lease {self._lock.name} has passed to another replica")
            if leads:
                if self._term is None:
                    logger.info("Leading, with the Lease %s", self._lock.name)
                    metrics.LEADER.set(1)
                self._term, self._writes_until = record.acquire_time, started + _WRITE_SECONDS
                self._standby_until = 0
                self._renewed.set()
            elif (
                record.holder_identity not in (None, self._lock.identity)
                and self._lock.lease_reference is not seen
            ):
                self._standby_until = started + LEASE_SECONDS
            await asyncio.sleep(_RENEW_SECONDS if leads else _WAIT_SECONDS)

    async def release(self) -> None:
        if time.monotonic() < self._writes_until:
            self._writes_until, lock = 0, self._lock
            patch = [
                {"op": "test", "path": "/spec/holderIdentity", "value": lock.identity},
                {"op": "remove", "path": "/spec/holderIdentity"},
            ]
            with contextlib.suppress(ApiException, aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(_ATTEMPT_SECONDS):
                    await lock.api_instance.patch_namespaced_lease(
                        lock.name, lock.namespace, patch, _content_type="application/json-patch+json"
                    )

    async def _attempt(self) -> bool:
        try:
            async with asyncio.timeout(_ATTEMPT_SECONDS):
                return bool(await self._elector.try_acquire_or_renew())
        except (ApiException, aiohttp.ClientError, TimeoutError) as error:
            logger.warning("cannot take the Lease %s: %r", self._lock.name, error)
            return False
