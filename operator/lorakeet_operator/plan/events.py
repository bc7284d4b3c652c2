"""Which Kubernetes events a change of status causes."""

from lorakeet_operator.plan.adapter_status import TRANSIENT_REASONS
from lorakeet_operator.plan.checks import SHAPES_ONLY
from lorakeet_operator.plan.conditions import Cause, find_condition, is_condition_true
from lorakeet_operator.resources.adapter import AdapterStatus
from lorakeet_operator.resources.deployment import DeploymentStatus, InferenceDeployment


def adapter_events(before: AdapterStatus, status: AdapterStatus, cause: Cause) -> list[Cause]:
    """`cause` is that of `Ready`. Each warning about a revision is an event once, when it first appears."""
    known = _warnings(before)
    new = [Cause("AdapterWarning", message) for message in _warnings(status) if message not in known]
    return (
        _ready_events(before, status, cause)
        + new
        + _side_faults(before, status)
        + _base_events(before, status)
    )


def _side_faults(before: AdapterStatus, status: AdapterStatus) -> list[Cause]:
    """One event for each new fault that leaves the adapter Ready."""
    return [
        Cause(one.reason, one.message)
        for one in status.conditions
        if one.type in ("Following", "FitsNewBase") and one.status == "False"
        if (previous := find_condition(before.conditions, one.type)) is None or previous.reason != one.reason
    ]


def _base_events(before: AdapterStatus, status: AdapterStatus) -> list[Cause]:
    """An adapter passes its check on any weights of the right shape, but was trained on one set of them."""
    then, now = before.stable, status.stable
    if not (then and now and now.base_revision) or then.checked_on in ("", SHAPES_ONLY, now.checked_on):
        return []
    if then.revision != now.revision or then.base_revision == now.base_revision:
        return []
    message = (
        f"It was admitted on {then.base_revision or 'an earlier revision'} of the base model, and is now "
        f"served on {now.base_revision}. The shapes fit, but its answers may differ: evaluate it again."
    )
    return [Cause("BaseModelChanged", message)]


def _warnings(status: AdapterStatus) -> list[str]:
    tracks = {one.revision: one for one in (status.stable, status.canary) if one}
    return [f"Revision {revision}: {text}" for revision, one in tracks.items() for text in one.warnings or ()]


def _ready_events(before: AdapterStatus, status: AdapterStatus, cause: Cause) -> list[Cause]:
    """One event when the reason of `Ready` or the revision changes."""
    previous = find_condition(before.conditions, "Ready")
    unchanged = previous and previous.reason == cause.reason and before.revision == status.revision
    if unchanged or cause.reason in TRANSIENT_REASONS:
        return []
    if is_condition_true(status.conditions, "Ready"):
        message = f"Revision {status.revision} is served as {status.served_name}."
        return [Cause(cause.reason, message, fault=False)]
    return [cause]


def deployment_events(
    deployment: InferenceDeployment, status: DeploymentStatus, causes: dict[str, Cause]
) -> list[Cause]:
    """One event for each new reason, and one when autoscaling changes the replica count."""
    before = deployment.status
    events = {}
    for name, cause in causes.items():
        previous = find_condition(before.conditions, name)
        # A condition's first value is worth an event only if it is `Ready` or a fault.
        is_news = previous.reason != cause.reason if previous else cause.fault or name == "Ready"
        if is_news:
            events[cause.reason] = cause
    if deployment.spec.autoscaling and before.desired_replicas not in (None, status.desired_replicas):
        message = f"From {before.desired_replicas} to {status.desired_replicas} pods, to follow the load."
        events["Scaled"] = Cause("Scaled", message, fault=False)
    return list(events.values())
