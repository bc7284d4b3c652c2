"""Conditions, and the causes that they give."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from lorakeet_operator.resources.fields import Condition

MAX_MESSAGE = 1024
IF_IT_LASTS = "If this lasts, see the InferenceDeployment's Progressing condition."


@dataclass(frozen=True)
class Cause:
    reason: str
    message: str
    fault: bool = True
    """False for a state that is expected, or that will pass by itself."""


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def seconds(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def find(conditions: Iterable[Condition], name: str) -> Condition | None:
    return next((one for one in conditions if one.type == name), None)


def holds(conditions: Iterable[Condition], name: str) -> bool:
    found = find(conditions, name)
    return found is not None and found.status == "True"


def condition(
    name: str, value: bool, cause: Cause, generation: int, previous: list[Condition], now: float
) -> Condition:
    before = find(previous, name)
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
