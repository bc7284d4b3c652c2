from lorakeet.common.routing import Demand
from lorakeet_operator.plan.scaling import Autoscaler
from lorakeet_operator.resources.deployment import Autoscaling
from tests.operator.objects import server

SPEC = Autoscaling(
    min_replicas=0, max_replicas=4, target_requests=10, scale_up_seconds=10, scale_down_seconds=60
)


def gateway(held=0, idle=0):
    return Demand(held=held, in_flight=0, idle_seconds=idle, pods=[])


def follow(replicas, loads, gateways=None, needed=False, error=None):
    """The count after each second's load."""
    scaler = Autoscaler(replicas, 0)
    return [
        scaler.decide(
            SPEC,
            [server("pod", running=load // 2, waiting=load - load // 2, error=error)],
            gateways or [gateway()],
            needed,
            now,
        )
        for now, load in enumerate(loads, 1)
    ]


def test_a_lasting_load_adds_pods_up_to_the_maximum():
    assert follow(1, [25] * 12) == [1] * 10 + [3] * 2
    assert follow(1, [1000] * 12)[-1] == 4


def test_a_load_that_swings_changes_nothing():
    assert set(follow(2, ([40] * 5 + [0] * 30) * 10)) == {2}


def test_pods_go_only_after_the_whole_window():
    assert follow(3, [5] * 62) == [3] * 60 + [1] * 2


def test_the_last_pod_goes_only_when_every_gateway_has_been_idle():
    quiet = [0] * 100
    assert follow(1, quiet, [gateway(idle=61), gateway(idle=61)])[-1] == 0
    assert follow(1, quiet, [gateway(idle=61), gateway(idle=5)])[-1] == 1
    assert follow(1, quiet, [gateway(idle=61), None])[-1] == 1


def test_a_held_request_or_an_unchecked_adapter_wakes_a_pod_at_once():
    assert follow(0, [0]) == [0]
    assert follow(0, [0], [gateway(held=1)]) == [1]
    assert follow(0, [0], needed=True) == [1]


def test_no_pod_goes_while_one_does_not_answer():
    assert follow(3, [0] * 100, error="timeout")[-1] == 3
