"""Fixtures for tests that read buckets."""

import socket

import pytest

from tests.support.s3 import S3


def metadata_at(address):
    """The variables that send every look-up of a cloud identity to `HOST:PORT`."""
    google = dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), address)
    azure = dict.fromkeys(("AZURE_MSI_ENDPOINT", "IDENTITY_ENDPOINT"), f"http://{address}/identity")
    return google | azure | {"AWS_METADATA_ENDPOINT": f"http://{address}"}


@pytest.fixture(scope="session", autouse=True)
def no_cloud_identity():
    """A test must not reach the metadata service of the machine that runs it: this port refuses instead."""
    with socket.socket() as closed, pytest.MonkeyPatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        for name, value in metadata_at(f"127.0.0.1:{closed.getsockname()[1]}").items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server
