"""Follows the sources of adapters with `refreshSeconds`, each in a background task.

A pod lists the source and compares that with what its pin remembers. So following costs no reconcile and no
write until something changes, and a new operator downloads nothing.
"""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from lorakeet.common import preflight
from lorakeet.common.tenants import Confinement
from lorakeet_operator.plan.access import redact
from lorakeet_operator.plan.adapter_status import FOLLOWING
from lorakeet_operator.plan.checks import CheckRequest
from lorakeet_operator.plan.conditions import Cause, find_condition
from lorakeet_operator.plan.pods import ServerPod
from lorakeet_operator.plan.revisions import Revisions
from lorakeet_operator.reconcile.adapter_checker import run_check
from lorakeet_operator.reconcile.pod_client import PodClient, PodError
from lorakeet_operator.resources.adapter import CheckedRevision

_AT_ONCE = 8
"""Listings, and downloads, of each tenant."""
_PROBE_TIMEOUT_SECONDS = 60
_NO_POD_SECONDS = 5

_OUTDATED = Cause("PodsOutdated", "The deployment's pods are of a release that cannot follow a source.")


@dataclass
class Following:
    pinned: CheckRequest
    """The check of the revision that is served."""
    seconds: int
    cause: Cause = FOLLOWING
    update: CheckedRevision | None = None
    task: asyncio.Task[None] = field(init=False, repr=False)


class Follower:
    def __init__(self, client: PodClient, enqueue: Callable[[], None]) -> None:
        self._client = client
        self._enqueue = enqueue
        self._pods: list[ServerPod] = []
        self._probes: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_AT_ONCE))
        self._downloads: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_AT_ONCE))
        self.followed: dict[str, Following] = {}
        """By the adapter's UID."""

    def set_desired(self, adapters: Sequence[Revisions], pods: list[ServerPod]) -> None:
        previous, self.followed, self._pods = self.followed, {}, pods
        for revisions in adapters:
            adapter, pinned = revisions.adapter, revisions.followed
            if pinned is None or (seconds := adapter.spec.refresh_seconds) is None:
                continue
            known = previous.get(uid := adapter.metadata.uid)
            if known and not known.update and (known.pinned, known.seconds) == (pinned, seconds):
                self.followed[uid] = previous.pop(uid)
                continue
            following = self.followed[uid] = Following(pinned, seconds)
            stored = find_condition(adapter.status.conditions, "Following")
            if not known and stored and stored.status == "False":
                following.cause = Cause(stored.reason, stored.message)
            following.task = asyncio.create_task(self._follow(following))
        for obsolete in previous.values():
            obsolete.task.cancel()

    def updates(self, uid: str, confinement: Confinement | None) -> list[CheckedRevision]:
        """A newer revision, if one was found under the adapter's present rights."""
        found = self.followed.get(uid)
        return [found.update] if found and found.update and found.pinned.confinement == confinement else []

    async def _follow(self, following: Following) -> None:
        """Ends once it has an update. The reconcile that takes it starts the next task."""
        # Adapters that were applied together, or found by a new operator, must not all be listed together.
        await asyncio.sleep(random.uniform(0, following.seconds))
        refused: dict[str, Cause] = {}
        while True:
            outcome = await self._look(following.pinned, refused)
            if isinstance(outcome, CheckedRevision):
                following.update = outcome
                self._enqueue()
                return
            if outcome != following.cause:
                following.cause = outcome
                self._enqueue()
            await asyncio.sleep(following.seconds)

    async def _look(self, pinned: CheckRequest, refused: dict[str, Cause]) -> CheckedRevision | Cause:
        """`refused` remembers the fingerprint of files that are no adapter, so that they are fetched once."""
        first = await self._probe(pinned)
        if isinstance(first, Cause):
            return first
        if not first.changed or first.fingerprint in refused:
            return refused.get(first.fingerprint, FOLLOWING)
        # In steps, so that a long wait for weights that may be on their way ends when they come.
        waited = 0.0
        while waited < first.settle_seconds:
            await asyncio.sleep(step := min(first.settle_seconds - waited, 10))
            again = await self._probe(pinned)
            if isinstance(again, Cause):
                return again
            waited = waited + step if again.fingerprint == first.fingerprint else 0
            first = again
        if not first.changed:
            return FOLLOWING
        async with self._downloads[pinned.tenant]:
            check = replace(pinned, pinned=None, fingerprint=first.fingerprint)
            outcome = await run_check(self._client, await self._pod(pinned), check)
        if isinstance(outcome, Cause):
            outcome = replace(outcome, message=f"What the source holds now was not taken: {outcome.message}")
            if outcome.reason == "InvalidAdapter":
                refused.clear()
                refused[first.fingerprint] = outcome
        return outcome

    async def _probe(self, pinned: CheckRequest) -> preflight.SourceProbe | Cause:
        async with self._probes[pinned.tenant]:
            pod, candidate = await self._pod(pinned), pinned.candidate
            if not pod.knows(preflight.FEATURE):
                return _OUTDATED
            try:
                probe = await self._client.call(
                    "POST",
                    f"{pod.url()}/admin/probe",
                    preflight.SourceProbe,
                    body=candidate.model_dump_json().encode(),
                    timeout=_PROBE_TIMEOUT_SECONDS,
                )
            except PodError as error:
                return Cause("CheckFailed", f"A pod could not list the source: {error}. It will be retried.")
        if probe.refusal:
            why = redact(probe.refusal.message, candidate.credentials)
            return Cause(probe.refusal.reason, f"The source cannot be followed: {why}")
        return probe

    async def _pod(self, check: CheckRequest) -> ServerPod:
        """Following wakes no deployment that has scaled to zero: it waits for a pod."""
        while not (able := [pod for pod in self._pods if pod.claims.issuperset(check.claims)]):
            await asyncio.sleep(_NO_POD_SECONDS)
        return random.choice([pod for pod in able if pod.knows(preflight.FEATURE)] or able)
