"""How checks are started between reconciles."""

import asyncio
import time

import pytest

from lorakeet.common.catalog import Admitted, Pin
from lorakeet.common.preflight import Fit
from lorakeet_operator.plan.access import Access
from lorakeet_operator.plan.checks import check_of
from lorakeet_operator.reconcile.adapter_checker import AdapterChecker
from lorakeet_operator.reconcile.pod_client import PodError
from tests.operator.objects import BASE, server

CHECKS = {str(n): [check_of(f"s3://bucket/{n}", None, "", Access("base", (), {}), BASE)] for n in range(100)}


class Pods:
    """Stands for the pod set and its client."""

    def __init__(self, error=None):
        self.client, self.error = self, error
        self.calls = self.at_once = self.most_at_once = 0

    def poll_now(self, pod):
        pass

    async def call(self, *_, **__):
        self.calls += 1
        self.at_once += 1
        self.most_at_once = max(self.most_at_once, self.at_once)
        await asyncio.sleep(0)
        self.at_once -= 1
        if self.error:
            raise self.error
        return Fit(admitted=Admitted(pin=Pin(revision="r"), rank=8, size_bytes=1, load_seconds=0))


def after_one_reconcile(pods, then=lambda checker: None):
    async def run():
        checker = AdapterChecker(pods, lambda: None)
        checker.set_desired(CHECKS)
        checker.dispatch([server("pod")], 0, time.time())
        then(checker)
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others)
        return checker

    return asyncio.run(run())


def test_checks_that_pass_start_their_successors_eight_at_a_time():
    checker = after_one_reconcile(pods := Pods())
    assert all(checker.passed(uid, None) for uid in CHECKS)
    assert (pods.calls, pods.most_at_once) == (100, 8)


def test_a_pod_that_has_died_does_not_fail_the_whole_queue():
    checker = after_one_reconcile(Pods(PodError("it is gone")))
    assert sum(bool(checker.refusals(uid)) for uid in CHECKS) == 8


@pytest.mark.parametrize("kept", [0, 8])
def test_checks_that_are_no_longer_wanted_are_not_started(kept):
    pods = Pods()
    after_one_reconcile(pods, lambda checker: checker.set_desired(dict(list(CHECKS.items())[:kept])))
    assert pods.calls == kept
