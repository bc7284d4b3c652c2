import pytest

from tests.operator.tenant import Tenant, install
from tests.support.cluster import LocalCluster


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        install(cluster)
        yield cluster


@pytest.fixture
def tenant(cluster):
    tenant = Tenant(cluster)
    tenant.save("model")
    yield tenant
    tenant.close()
