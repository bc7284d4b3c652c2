"""End-to-end tests, on a cluster with a kubelet. `make test` leaves them out: see docs/contributing.md."""

import os

import pytest

from tests.e2e import user
from tools.programs import ToolError


def pytest_collection_modifyitems(items):
    """The upgrade starts from an empty cluster, and leaves the chart installed for the others."""
    items.sort(key=lambda item: item.path.name != "test_upgrade.py")


@pytest.fixture(scope="session")
def client(tiny_model, tiny_adapters):
    if not os.environ.get("KUBECONFIG") or not user.TAG:
        pytest.exit("Name a cluster that you can spare: make test-e2e KUBECONFIG=FILE, or make test-node.", 1)
    with user.namespaces():
        user.start_client(tiny_adapters | {"model": tiny_model, "overwritten": tiny_adapters["small"]})
        yield


@pytest.fixture(scope="module", autouse=True)
def no_deployment_left(client):
    yield
    user.kubectl("delete", "infd,lora", "--all", "--cascade=foreground")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Adds the cluster's state to a failure, since the cluster is emptied afterwards."""
    report = yield
    if report.failed:
        for arguments in (
            ["get", "pods,events", "--all-namespaces"],
            ["logs", "--selector=lorakeet.dev/deployment", "--prefix", "--tail=40"],
            [
                "logs",
                "--selector=app.kubernetes.io/component=operator",
                "-n",
                user.RELEASE_NAMESPACE,
                "--tail=40",
            ],
        ):
            try:
                said = user.kubectl(*arguments)
            except ToolError as error:
                said = str(error)
            report.sections.append((f"kubectl {' '.join(arguments)}", said))
    return report
