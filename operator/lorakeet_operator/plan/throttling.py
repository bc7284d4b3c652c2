"""Detects sustained CFS throttling of a deployment's pods, for the `CPUThrottled` condition."""

from collections import deque
from typing import NamedTuple

from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.pods import ServerPod
from lorakeet_operator.render.cpu import Cpu

WINDOW_SECONDS = 30
SET_THRESHOLD = 0.25
CLEAR_THRESHOLD = 0.10
MIN_PERIODS = 100
"""The least denominator of the throttled ratio. An idle pod runs in too few periods for a meaningful one."""


class _Sample(NamedTuple):
    time: float
    periods: int
    throttled: int


class ThrottlingMonitor:
    """Keeps one window of each ready pod's CFS counters. Start-up is ignored, since it hits any limit."""

    def __init__(self) -> None:
        self._samples: dict[str, deque[_Sample]] = {}

    def is_throttled(self, servers: list[ServerPod], before: bool) -> bool:
        kept = {}
        for server in servers:
            if server.ready and server.report:
                samples = kept[server.instance_id] = self._samples.get(server.instance_id, deque())
                if not samples or samples[-1].time < server.reported_at:
                    cpu = server.report.cpu
                    samples.append(_Sample(server.reported_at, cpu.periods, cpu.throttled_periods))
                while len(samples) > 1 and samples[-1].time - samples[1].time >= WINDOW_SECONDS:
                    samples.popleft()
        self._samples = kept
        shares = [
            (last.throttled - first.throttled) / max(last.periods - first.periods, MIN_PERIODS)
            for first, last in ((samples[0], samples[-1]) for samples in kept.values())
            if last.time - first.time >= WINDOW_SECONDS
        ]
        if not shares:
            return before and any(server.ready for server in servers)
        return max(shares) >= (CLEAR_THRESHOLD if before else SET_THRESHOLD)


def throttling_cause(throttled: bool, cpu: Cpu | None, servers: list[ServerPod]) -> Cause:
    if not throttled or cpu is None:
        return Cause("WithinLimit", "No pod is being held back by its CPU limit.", fault=False)
    # A pod that was resized in place has another limit than the spec.
    limit = min(
        (f"{one.report.cpu.limit_cores:g}" for one in servers if one.report), key=float, default=cpu.limit
    )
    symptom = f"The kernel keeps stopping pods at their CPU limit of {limit}, which slows loads and tokens."
    if cpu.budget.warnings:
        return Cause(
            "TooManyThreads",
            f"{symptom} Remove spec.threads and any thread variable in spec.podTemplate, or raise spec.cpu. "
            f"{cpu.budget.warnings[0]}",
        )
    return Cause("LimitTooLow", f"{symptom} Raise spec.cpu, or add replicas.")
