import sys
from concurrent.futures import wait
from contextlib import closing
from pathlib import Path

import pytest

from tests.operator.on_cluster import in_pod
from tests.operator.on_cluster.side_by_side import running, scenario_of
from tests.operator.tenant import Tenant, install
from tests.support.cluster import LocalCluster


def pytest_collection_modifyitems(items):
    """The main thread's tests overlap with those that run side by side. Those that run alone come last."""
    places = [place for place, item in enumerate(items) if item.path.parent == Path(__file__).parent]
    ours = [items[place] for place in places]
    ours.sort(key=lambda item: ("alone" in item.fixturenames, scenario_of(item) is not None))
    for place, item in zip(places, ours, strict=True):
        items[place] = item


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.stand_in("in-pod", [sys.executable, "-P", in_pod.__file__])
        install(cluster, {"image": {"operator": "in-pod"}})
        yield cluster


@pytest.fixture(scope="package", autouse=True)
def runs(request, cluster):
    with running(filter(None, map(scenario_of, request.session.items)), cluster) as runs:
        yield runs


@pytest.fixture(scope="package")
def alone(runs, cluster):
    """The cluster, for a test that disturbs the operator or the API server."""
    wait(runs.values())
    return cluster


@pytest.fixture
def tenant(alone):
    with closing(Tenant(alone)) as tenant:
        tenant.save("model")
        yield tenant
