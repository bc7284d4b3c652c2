"""The local cluster, with what tests do to one."""

import json
import os
import signal
import uuid

import pytest

from tools.local_cluster.cluster import Cluster
from tools.programs import ToolError
from tools.waiting import wait_for

__all__ = ["LocalCluster", "ToolError", "condition", "wait_for"]


def condition(item, kind="Ready"):
    """One of an object's conditions, or an empty dict."""
    return next((each for each in item.get("status", {}).get("conditions", []) if each["type"] == kind), {})


class LocalCluster(Cluster):
    def apply(self, *objects, namespace="default"):
        listing = {"apiVersion": "v1", "kind": "List", "items": objects}
        return self.kubectl("apply", "--namespace", namespace, "--filename=-", stdin=json.dumps(listing))

    def new_namespace(self, labels=None):
        """The name of a fresh namespace, once pods can be created in it."""
        name = f"test-{uuid.uuid4().hex[:8]}"
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        wait_for(lambda: self.get("serviceaccount", "default", "--namespace", name))
        return name

    def claim(self, name, namespace="default", access_mode="ReadWriteMany"):
        """Creates a claim and returns its folder."""
        spec = {"accessModes": [access_mode], "resources": {"requests": {"storage": "1Gi"}}}
        claim = {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": name},
            "spec": spec,
        }
        self.apply(claim, namespace=namespace)
        folder = self.layout.claim(namespace, name)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def pods(self, selector, namespace="default"):
        return self.get("pods", "--namespace", namespace, "--selector", selector)["items"]

    def stand_in(self, image, command):
        """Containers of this image run `command` in place of the first word of their own."""
        path = self.layout.stand_ins
        staged = path.with_suffix(".new")
        staged.write_text(json.dumps(json.loads(path.read_text()) | {image: [str(word) for word in command]}))
        staged.replace(path)

    def pid(self, pod, namespace="default", container=None):
        """Of a running container: the pod's first, unless one is named."""
        statuses = self.get("pod", pod, "--namespace", namespace)["status"]["containerStatuses"]
        status = next(each for each in statuses if container in (None, each["name"]))
        assert "running" in status["state"], status
        return int(status["containerID"].removeprefix("process://"))

    def kill_container(self, pod, namespace="default", container=None, by=signal.SIGKILL):
        """Signals all of a container's processes. SIGSTOP makes it hang, and SIGCONT wakes it."""
        os.killpg(self.pid(pod, namespace, container), by)

    def restart_api_server(self):
        self.stop_api_server()
        self.start_api_server()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """An empty cluster for one module, for a conftest.py to import."""
    with LocalCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster
