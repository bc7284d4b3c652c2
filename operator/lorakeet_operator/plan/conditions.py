"""Helpers for `status.conditions`, like those of apimachinery's `meta` package."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from lorakeet_operator.resources.fields import Condition

MAX_MESSAGE = 1024
KSTATUS = ("Reconciling", "Stalled")
SEE_PROGRESSING = "If this lasts, see the InferenceDeployment's Progressing condition."


@dataclass(frozen=True)
class Cause:
    """The reason and message of a condition or an event."""

    reason: str
    message: str
    fault: bool = True
    """True makes its event a Warning. False for a state that is expected, or resolves by itself."""


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_timestamp(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def find_condition(conditions: Iterable[Condition], name: str) -> Condition | None:
    return next((one for one in conditions if one.type == name), None)


def is_condition_true(conditions: Iterable[Condition], name: str) -> bool:
    found = find_condition(conditions, name)
    return found is not None and found.status == "True"


def kstatus(unfinished: Cause | None) -> dict[str, tuple[bool, Cause]]:
    """The conditions by which Flux and other users of kstatus judge health. Each is there only while true."""
    if unfinished is None:
        return {}
    return {"Stalled" if unfinished.fault else "Reconciling": (True, unfinished)}


def build_condition(
    name: str, value: bool, cause: Cause, generation: int, previous: list[Condition], now: float
) -> Condition:
    """Keeps the previous `lastTransitionTime` unless the condition's status has changed."""
    before = find_condition(previous, name)
    return Condition(
        type=name,
        status="True" if value else "False",
        reason=cause.reason,
        message=cause.message[:MAX_MESSAGE],
        observed_generation=generation,
        last_transition_time=before.last_transition_time
        if before and before.status == str(value)
        else timestamp(now),
    )
