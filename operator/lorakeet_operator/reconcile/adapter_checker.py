"""Runs adapter checks on server pods in background tasks, and keeps their results."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from lorakeet.common.preflight import FEATURE, Fit
from lorakeet.common.tenants import Confinement
from lorakeet_operator.plan.checks import CheckRequest
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.pods import ServerPod
from lorakeet_operator.reconcile.pod_client import PodClient, PodError
from lorakeet_operator.reconcile.pod_set import PodSet
from lorakeet_operator.resources.adapter import CheckedRevision

_MAX_RECENT_PER_POD = 8
"""Running checks younger than `_SLOW_SECONDS`. Older ones do not count, so slow sources block no others."""
_SLOW_SECONDS = 2
_MAX_RUNNING_PER_POD = 32
_MAX_RUNNING_PER_TENANT = 8
"""In each pod, so that one tenant's slow sources leave room for the others' checks."""
_LOOKAHEAD = 32
"""How far into the queue a successor is looked for when a check passes. A reconcile looks at all of it."""
_TIMEOUT_SECONDS = 1800
_INITIAL_BACKOFF_SECONDS = 2
_MAX_BACKOFF_SECONDS = 300


@dataclass
class CheckState:
    """The state of one check of one adapter."""

    passed: CheckedRevision | None = None
    refusal: Cause | None = None
    failures: int = 0
    retry_at: float = 0
    task: asyncio.Task[None] | None = field(default=None, repr=False)
    pod: ServerPod | None = field(default=None, repr=False)
    started: float = 0

    @property
    def running(self) -> bool:
        return self.task is not None and not self.task.done()

    def cancel(self) -> None:
        if self.task:
            self.task.cancel()
            self.task = None


class AdapterChecker:
    def __init__(self, pod_set: PodSet, enqueue: Callable[[], None]) -> None:
        self._pod_set = pod_set
        self._enqueue = enqueue
        self._states: dict[str, dict[CheckRequest, CheckState]] = {}
        """By the adapter's UID."""
        self._assigned = Counter[str]()
        """How many checks each pod has been given so far, by instance id."""
        self._pods: list[ServerPod] = []
        self._tenancy_since = 0
        self._queue: list[tuple[CheckRequest, CheckState]] = []
        """These three are from the last `dispatch`."""
        self._running: list[tuple[CheckRequest, CheckState]] = []

    @property
    def has_first_attempts(self) -> bool:
        """Whether some check has not failed yet. Retries do not count: they would prevent scaling to zero."""
        return any(not state.failures and not state.passed for _, state in self._all())

    @property
    def checked_by(self) -> dict[str, str]:
        """For each revision that has just passed, the pod that checked it and so has it in memory."""
        return {
            state.passed.revision: state.pod.name for _, state in self._all() if state.passed and state.pod
        }

    def passed(self, uid: str, confinement: Confinement | None) -> list[CheckedRevision]:
        """Only checks made under the adapter's present rights count."""
        checks = self._states.get(uid, {}).items()
        return [state.passed for check, state in checks if state.passed and check.confinement == confinement]

    def refusals(self, uid: str) -> dict[CheckRequest, Cause]:
        return {check: state.refusal for check, state in self._states.get(uid, {}).items() if state.refusal}

    def outcomes(self, uid: str) -> dict[CheckRequest, CheckedRevision | Cause]:
        checks = self._states.get(uid, {}).items()
        return {check: outcome for check, state in checks if (outcome := state.passed or state.refusal)}

    def set_desired(self, desired: Mapping[str, Sequence[CheckRequest]]) -> None:
        """Takes the checks that each adapter (by UID) needs. Any other is cancelled and forgotten."""
        previous, self._states, self._queue = self._states, {}, []
        for uid, checks in desired.items():
            known = previous.get(uid, {})
            self._states[uid] = {check: known.pop(check, CheckState()) for check in dict.fromkeys(checks)}
        for obsolete in previous.values():
            for state in obsolete.values():
                state.cancel()

    def dispatch(self, pods: list[ServerPod], tenancy_since: int, now: float) -> float:
        """Starts as many due checks as `pods` have capacity for. Returns when to call it again.

        A tenant's check needs a pod with catalog `tenancy_since` or a later one. An earlier catalog may still
        give the tenant a revision by a right that it has lost, and the pod would not ask the source.
        """
        self._pods, self._tenancy_since = pods, tenancy_since
        self._assigned = Counter({pod.instance_id: self._assigned[pod.instance_id] for pod in pods})
        for _, state in self._running:
            if state.pod and state.pod.instance_id not in self._assigned:
                state.cancel()  # its pod is no longer eligible
        self._queue = self._waiting() if pods else []
        for pod in self._start_checks(now, len(self._queue)):
            # If the pod has just hung, this poll detects it, and the next reconcile moves its checks.
            self._pod_set.poll_now(pod)
        due = (state.retry_at if now < state.retry_at else now + _SLOW_SECONDS for _, state in self._queue)
        return min(due, default=math.inf)

    def _start_checks(self, now: float, lookahead: int) -> list[ServerPod]:
        """Starts those of the queue's first `lookahead` checks that can start. Returns their pods."""
        self._running = [(check, state) for check, state in self._running if state.running]
        running, recent, by_tenant = Counter[str](), Counter[str](), Counter[tuple[str, str]]()

        def count(check: CheckRequest, state: CheckState) -> None:
            assert state.pod
            running[state.pod.instance_id] += 1
            recent[state.pod.instance_id] += now - state.started < _SLOW_SECONDS
            by_tenant[check.tenant, state.pod.instance_id] += 1

        def has_capacity(pod: ServerPod) -> bool:
            key = pod.instance_id
            return recent[key] < _MAX_RECENT_PER_POD and running[key] < _MAX_RUNNING_PER_POD

        def can_run(pod: ServerPod, check: CheckRequest) -> bool:
            if not pod.claims.issuperset(check.claims) or (check.new_base and not pod.knows(FEATURE)):
                return False
            return not check.tenant or (
                pod.knows("tenants")
                and pod.catalog_number >= self._tenancy_since
                and by_tenant[check.tenant, pod.instance_id] < _MAX_RUNNING_PER_TENANT
            )

        for check, state in self._running:
            count(check, state)
        available, used, left = [pod for pod in self._pods if has_capacity(pod)], [], []
        for check, state in self._queue[:lookahead]:
            eligible = [pod for pod in available if can_run(pod, check)]
            if now < state.retry_at or not eligible:
                left.append((check, state))
                continue
            if check.pinned:
                eligible = [pod for pod in eligible if pod.holds(check.pinned[0])] or eligible
            # Round robin spreads the adapters, since the pod that checks one is the first to keep it warm.
            pod = min(eligible, key=lambda pod: (running[pod.instance_id], self._assigned[pod.instance_id]))
            state.pod, state.started = pod, now
            state.task = asyncio.create_task(self._run_check(pod, check, state))
            self._running.append((check, state))
            self._assigned[pod.instance_id] += 1
            count(check, state)
            used.append(pod)
            if not has_capacity(pod):
                available.remove(pod)
        self._queue[:lookahead] = left
        return used

    def _waiting(self) -> list[tuple[CheckRequest, CheckState]]:
        """First attempts before retries. Among equals, tenants take turns."""
        turns, ranked = Counter[str](), []
        for check, state in sorted(self._all(), key=lambda pair: (not pair[1].running, pair[1].failures)):
            turns[check.tenant] += 1
            if not state.running and not state.passed:
                ranked.append(((state.failures, turns[check.tenant]), (check, state)))
        return [pair for _, pair in sorted(ranked, key=lambda one: one[0])]

    def _all(self) -> Iterator[tuple[CheckRequest, CheckState]]:
        return (pair for checks in self._states.values() for pair in checks.items())

    async def _run_check(self, pod: ServerPod, check: CheckRequest, state: CheckState) -> None:
        outcome = await run_check(self._pod_set.client, pod, check)
        if isinstance(outcome, Cause):
            backoff = _INITIAL_BACKOFF_SECONDS * 2 ** min(state.failures, 10)
            state.refusal, state.retry_at = outcome, time.time() + min(backoff, _MAX_BACKOFF_SECONDS)
            state.failures += 1
        else:
            state.passed, state.refusal, state.task = outcome, None, None
            # A reconcile takes time for every adapter, so thousands of checks must not need one each.
            self._start_checks(time.time(), _LOOKAHEAD)
        self._enqueue()


async def run_check(client: PodClient, pod: ServerPod, check: CheckRequest) -> CheckedRevision | Cause:
    route, body = check.request()
    try:
        answer = await client.call(
            "POST", f"{pod.url()}{route}", Fit, body=body.model_dump_json().encode(), timeout=_TIMEOUT_SECONDS
        )
    except PodError as error:
        return Cause("CheckFailed", f"Pod {pod.name} could not check it: {error}. It will be retried.")
    return check.outcome(answer)
