"""The retry policy of one request: which pods may still get it, and when to give up. No I/O.

A pod that *declines* a request (429, or 503 while draining) was not harmed by it, so any other may get it.
A pod that *loses* it (a broken connection, a failed engine, a hang) may have been killed by it. The gateway
cannot tell that request from the others that were on the pod, so it limits what each of them can go on to do.
"""

from collections.abc import Sequence

from aiohttp import web

from lorakeet_operator.gateway.messages import GatewayError
from lorakeet_operator.gateway.routing import Pod

MAX_ATTEMPTS = 4
"""Attempts that reached a pod, whatever became of them."""
MAX_LOSSES = 2


class RetryState:
    def __init__(self) -> None:
        self._attempts = 0
        self._declined: dict[Pod, web.StreamResponse] = {}
        self._lost_by: list[Pod] = []
        self._suspect = False

    @property
    def exhausted(self) -> bool:
        return self._attempts >= MAX_ATTEMPTS or len(self._lost_by) >= MAX_LOSSES

    @property
    def may_be_held(self) -> bool:
        """Whether the request may wait for a pod when none is ready."""
        return not self._declined and not self._suspect

    def candidates(self, ready: Sequence[Pod]) -> list[Pod]:
        """The pods for the next attempt. A suspect is never sent to the last ready pod."""
        if self._suspect and len(ready) < 2:
            return []
        pods = [pod for pod in ready if pod not in self._declined]
        return [pod for pod in pods if pod not in self._lost_by] or pods

    def record_declined(self, pod: Pod, response: web.StreamResponse) -> None:
        self._attempts += 1
        self._declined[pod] = response

    def record_unavailable(self) -> None:
        """The pod was draining or already down, which says nothing about the request."""
        self._attempts += 1

    def record_lost(self, pod: Pod, *, pod_died: bool) -> None:
        self._attempts += 1
        self._lost_by.append(pod)
        self._suspect |= pod_died

    def final_response(self, path: str = "") -> web.StreamResponse:
        """What the client gets when no further attempt is made."""
        if self._suspect:
            # OpenAI's and Anthropic's clients would otherwise resend it by themselves, to the remaining pods.
            return GatewayError(
                502,
                "pod_lost",
                "a server pod failed while it had this request. The request is not retried further, in case "
                "it was the cause. See the pods' logs",
                should_retry=False,
            ).response(path)
        if self._declined:
            return self._declined.popitem()[1]
        message = f"server pods failed {self._attempts} times to answer. See their logs"
        return GatewayError(502, "no_answer", message).response(path)
