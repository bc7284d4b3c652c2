"""Asks pods to check adapters, and remembers what they said."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lorakeet.common.catalog import Admission, Candidate
from lorakeet_operator.plan.access import claim_of, redact
from lorakeet_operator.plan.adapter_status import explain
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.pods import Server
from lorakeet_operator.plan.revisions import Check
from lorakeet_operator.reconcile.pod_client import PodError
from lorakeet_operator.reconcile.pod_set import PodSet
from lorakeet_operator.resources.adapter import Checked

_AT_ONCE = 8
"""For each pod. A check older than `_SLOW_SECONDS` gives up its place, so slow sources hold nobody back."""
_SLOW_SECONDS = 2
_AT_MOST = 32
_TIMEOUT_SECONDS = 1800
_INITIAL_BACKOFF_SECONDS = 2
_MAX_BACKOFF_SECONDS = 300


@dataclass
class CheckState:
    """The state of one check of one adapter."""

    passed: Checked | None = None
    refusal: Cause | None = None
    failures: int = 0
    retry_at: float = 0
    task: asyncio.Task[None] | None = field(default=None, repr=False)
    pod: Server | None = field(default=None, repr=False)
    started: float = 0

    @property
    def running(self) -> bool:
        return self.task is not None and not self.task.done()

    def cancel(self) -> None:
        if self.task:
            self.task.cancel()
            self.task = None


class AdapterChecker:
    def __init__(self, pod_set: PodSet) -> None:
        self._pod_set = pod_set
        self._states: dict[str, dict[Check, CheckState]] = {}
        self._turns = Counter[str]()

    @property
    def unanswered(self) -> bool:
        """Some check has never been made. Retries do not count: they would keep a pod awake for ever."""
        return any(not one.failures for of_one in self._states.values() for one in of_one.values())

    @property
    def checkers(self) -> dict[str, str]:
        """For each revision that has just passed, the pod that now has it in memory."""
        every = (one for of_one in self._states.values() for one in of_one.values())
        return {one.passed.revision: one.pod.name for one in every if one.passed and one.pod}

    def passed(self, uid: str) -> list[Checked]:
        return [one.passed for one in self._states.get(uid, {}).values() if one.passed]

    def refusals(self, uid: str) -> dict[Check, Cause]:
        return {check: one.refusal for check, one in self._states.get(uid, {}).items() if one.refusal}

    def want(self, wanted: Mapping[str, Sequence[Check]], pods: list[Server], now: float) -> float:
        """Starts what `pods` have room for, drops what is no longer wanted, and says when to call again."""
        before, self._states = self._states, {}
        for uid, checks in wanted.items():
            known = before.get(uid, {})
            self._states[uid] = {check: known.pop(check, CheckState()) for check in dict.fromkeys(checks)}
        for dropped in before.values():
            for state in dropped.values():
                state.cancel()

        every = [pair for of_one in self._states.values() for pair in of_one.items()]
        self._turns = Counter({pod.instance_id: self._turns[pod.instance_id] for pod in pods})
        busy, fresh = Counter[str](), Counter[str]()
        for _, state in every:
            asked = state.pod.instance_id if state.pod else ""
            if state.running and asked not in self._turns:
                state.cancel()
            elif state.running:
                busy[asked] += 1
                fresh[asked] += now - state.started < _SLOW_SECONDS

        again = math.inf
        free = [pod for pod in pods if fresh[pod.instance_id] < _AT_ONCE and busy[pod.instance_id] < _AT_MOST]
        for check, state in sorted(every, key=lambda pair: pair[1].failures):
            if state.running or not pods:
                continue
            claim = claim_of(check.source)
            able = [pod for pod in free if claim is None or claim in pod.claims]
            if now < state.retry_at or not able:
                again = min(again, state.retry_at if now < state.retry_at else now + _SLOW_SECONDS)
                continue
            # Taking turns spreads the adapters: the pod that checks one is the first to keep it warm.
            pod = min(able, key=lambda pod: (busy[pod.instance_id], self._turns[pod.instance_id]))
            for counter in (busy, fresh, self._turns):
                counter[pod.instance_id] += 1
            if fresh[pod.instance_id] >= _AT_ONCE or busy[pod.instance_id] >= _AT_MOST:
                free.remove(pod)
            state.pod, state.started = pod, now
            state.task = asyncio.create_task(self._ask(pod, check, state))
        return again

    async def _ask(self, pod: Server, check: Check, state: CheckState) -> None:
        client = self._pod_set.client
        candidate = Candidate(source=check.source, credentials=dict(check.credentials), pin=check.pin)
        body = candidate.model_dump_json().encode()
        # If the pod has just hung, its link finds that out, and the check goes to another.
        self._pod_set.poll_now(pod)
        try:
            answer = await client.call("POST", f"{pod.url()}/admin/admit", body, Admission, _TIMEOUT_SECONDS)
            if answer.admitted:
                state.passed, state.refusal = check.passed(answer.admitted), None
            elif answer.refusal:
                state.refusal = explain(
                    answer.refusal.reason, redact(answer.refusal.message, candidate.credentials)
                )
        except PodError as error:
            state.refusal = Cause(
                "CheckFailed", f"Pod {pod.name} could not check it: {error}. It will be retried."
            )
        if state.passed is None:
            pause = _INITIAL_BACKOFF_SECONDS * 2 ** min(state.failures, 10)
            state.retry_at = time.time() + min(pause, _MAX_BACKOFF_SECONDS)
            state.failures += 1
        client.changed()
