import itertools

from lorakeet_operator.plan.throttling import ThrottlingMonitor, throttling_cause
from lorakeet_operator.render.server import server_template
from tests.operator.objects import SETTINGS, deployment, server


def follow(throttled, periods=10, ready=True):
    """The condition after each second, given how many of that second's periods were throttled."""
    throttling, verdicts = ThrottlingMonitor(), [False]
    for now, total in enumerate(itertools.accumulate(throttled), 1):
        pod = server("pod", ready, at=now, periods=now * periods, throttled=total)
        verdicts.append(throttling.is_throttled([pod, server("calm", at=now)], verdicts[-1]))
    return verdicts[1:]


def test_throttling_counts_once_it_has_lasted_a_window():
    assert follow([5] * 32) == [False] * 30 + [True] * 2


def test_a_burst_a_start_and_an_idle_pod_do_not_count():
    assert not any(follow([0] * 40 + [10] * 5 + [0] * 40))
    assert not any(follow([10] * 60, ready=False))
    assert not any(follow([1, 0] * 30, periods=1))


def test_the_condition_clears_at_a_lower_share_than_sets_it():
    assert not any(follow([2] * 100))
    assert follow([10] * 40 + [2] * 100)[-1]
    assert not follow([10] * 40 + [0] * 30)[-1]


def test_too_many_threads_are_named_as_the_cause():
    _, cpu = server_template(deployment(cpu="2", threads=16), SETTINGS)
    cause = throttling_cause(True, cpu, [])
    assert (cause.reason, "spec.threads" in cause.message) == ("TooManyThreads", True)


def test_the_limit_that_is_named_is_the_one_that_a_pod_really_has():
    _, cpu = server_template(deployment(cpu="4"), SETTINGS)
    assert "CPU limit of 1," in throttling_cause(True, cpu, [server("resized")]).message
