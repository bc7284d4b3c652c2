"""Tests that keep to a namespace of their own spend most of their time waiting, so they run together."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from tests.operator.tenant import Tenant

AT_ONCE = 4


def side_by_side(scenario):
    """Makes a test of a function of a tenant. It starts with the cluster, and is collected in its turn."""

    def test(runs):
        runs[scenario].result()

    test.scenario = scenario
    return test


def scenario_of(item):
    return getattr(getattr(item, "function", None), "scenario", None)


@contextmanager
def running(scenarios, cluster):
    def run(scenario):
        with closing(Tenant(cluster)) as tenant:
            tenant.save("model")
            scenario(tenant)

    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        yield {scenario: pool.submit(run, scenario) for scenario in scenarios}
    finally:
        pool.shutdown(cancel_futures=True)
