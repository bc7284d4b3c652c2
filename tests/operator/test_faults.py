import pytest

from lorakeet_operator.plan.conditions import timestamp
from lorakeet_operator.plan.faults import first_fault, last_warning, surge_is_blocked
from tests.operator.objects import server

NO_ROOM = (
    "0/3 nodes are available: 1 Insufficient cpu, 2 Insufficient nvidia.com/gpu. preemption: no victims."
)
BESIDE_CPU_NODES = "0/3 nodes are available: 2 Insufficient memory, 3 Insufficient nvidia.com/gpu."


def pod(template, created, gpus, unschedulable=None, **more):
    one = server(template, ready=not unschedulable, created=created)
    one.body["metadata"]["labels"]["pod-template-hash"] = template
    one.body["spec"]["containers"] = [
        {"resources": {"requests": {"cpu": "3", "nvidia.com/gpu": str(gpus)} | more}}
    ]
    if unschedulable:
        scheduled = {"type": "PodScheduled", "reason": "Unschedulable", "message": unschedulable}
        one.body["status"]["conditions"].append(scheduled)
    else:
        one.body["spec"]["nodeName"] = "node"
    return one


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (pod("new", 50, 1, NO_ROOM), True),
        (pod("new", 50, 1, BESIDE_CPU_NODES, memory="64Gi"), True),
        (pod("new", 50, 1, BESIDE_CPU_NODES.replace("2 Ins", "3 Ins"), memory="64Gi"), False),
        (pod("new", 95, 1, NO_ROOM), False),
        (pod("new", 50, 8, NO_ROOM), False),
        (pod("old", 50, 1, NO_ROOM), False),
        (pod("new", 50, 1, "0/3 nodes are available: 3 node(s) had untolerated taint."), False),
    ],
    ids=[
        "it would fit",
        "only other nodes are too small",
        "every node is too small",
        "too soon",
        "it wants more",
        "a scale-up",
        "no room would help",
    ],
)
def test_an_old_pod_ends_first_only_where_that_makes_room(new, expected):
    assert surge_is_blocked([pod("old", 0, 1), new], now=100) is expected


@pytest.mark.parametrize(("started", "reason"), [(False, "OutOfMemory"), (True, None)])
def test_an_exit_is_the_cause_until_the_container_has_started_again(started, reason):
    one = server("pod", ready=False)
    ended = {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}
    one.body["status"]["containerStatuses"] = [{"name": "server", "started": started, "lastState": ended}]
    assert getattr(first_fault([], [one], {}), "reason", None) == reason


@pytest.mark.parametrize(("created", "reason"), [(1005, "Evicted"), (9000, None)])
def test_an_eviction_is_the_cause_while_its_replacement_starts_and_not_ever_after(created, reason):
    evicted = server("evicted", ready=False)
    evicted.body["status"] = {
        "phase": "Failed",
        "reason": "Evicted",
        "message": "The node was low on resource: ephemeral-storage.",
        "conditions": [{"type": "DisruptionTarget", "lastTransitionTime": timestamp(1000)}],
    }
    fault = first_fault([], [evicted, server("next", ready=False, created=created)], {})
    assert getattr(fault, "reason", None) == reason
    assert fault is None or "ephemeral-storage. For disk, set spec.ephemeralStorage" in fault.message


@pytest.mark.parametrize(
    ("reasons", "expected"),
    [
        (["FailedScheduling"], None),
        (["FailedScheduling", "FailedMount"], "FailedMount"),
        (["FailedMount", "Unhealthy"], None),
        (["Unhealthy", "FailedCreatePodSandBox"], "FailedCreatePodSandBox"),
    ],
)
def test_a_pending_pod_that_is_already_probed_waits_for_nothing(reasons, expected):
    events = [
        {"reason": one, "message": one, "lastTimestamp": timestamp(at)} for at, one in enumerate(reasons)
    ]
    assert last_warning(events[::-1]) == expected
