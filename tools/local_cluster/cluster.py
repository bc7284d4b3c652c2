"""Starts and stops one cluster, and runs kubectl and Helm against it."""

import contextlib
import functools
import json
import os
import secrets
import shutil
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import httpx

from tools.local_cluster import components
from tools.local_cluster.layout import NODE_NAME, PROMETHEUS_PORT, Layout, reserve_network
from tools.local_cluster.lifetime import end_with_parent
from tools.programs import ROOT, ToolError, output, program
from tools.waiting import wait_for

CHART = ROOT / "charts/lorakeet"
RELEASE = "lorakeet"
RELEASE_NAMESPACE = "lorakeet-system"

Component = Callable[[Layout], list[str]]


class Cluster:
    """A context manager. Any number can run at once, each in a folder of its own.

    Every start is from empty, except that the claims' folders are kept.
    """

    def __init__(self, folder: Path) -> None:
        network, self._reservation = reserve_network()
        self.layout = Layout(folder.resolve(), network)
        self.prometheus_url = f"http://{self.layout.address}:{PROMETHEUS_PORT}"
        self._processes: dict[Component, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._prepare_folder()
            self._start(components.etcd)
            self.start_api_server()
            for component in (components.controller_manager, components.scheduler, components.node):
                self._start(component)
            self._wait(components.node, lambda: self.kubectl("get", "node", NODE_NAME))
            self._wait(
                components.controller_manager, lambda: self.kubectl("get", "serviceaccount", "default")
            )
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        for component in reversed(list(self._processes)):
            self._stop(component)
        shutil.rmtree(self.layout.pods, ignore_errors=True)
        self._reservation.close()

    @functools.cached_property
    def environment(self) -> dict[str, str]:
        """This process's, pointed at the cluster and away from the developer's own Helm settings.

        Read once, as the cluster starts: threads run kubectl while pytest changes `os.environ`.
        """
        homes = {f"HELM_{kind}_HOME": str(self.layout.state / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
        ours = {"KUBECONFIG": str(self.layout.kubeconfig), "KUBECACHEDIR": str(self.layout.state / "cache")}
        return {k: v for k, v in os.environ.items() if not k.startswith("HELM_")} | homes | ours

    def kubectl(self, *arguments: str | Path, stdin: str = "") -> str:
        return output([program("kubectl"), *arguments], stdin, self.environment)

    def helm(self, *arguments: str | Path, stdin: str = "") -> str:
        return output([program("helm"), *arguments], stdin, self.environment)

    def get(self, *arguments: str) -> Any:
        """`kubectl get`, parsed."""
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def install_chart(
        self, values: dict[str, Any] | None = None, chart: Path = CHART, wait: bool = True
    ) -> str:
        """Installs or upgrades, and waits for the operator."""
        where = ["--namespace", RELEASE_NAMESPACE, "--create-namespace"]
        how = ["--install", *(["--wait"] if wait else []), "--timeout=3m", "--values=-"]
        return self.helm("upgrade", RELEASE, chart, *where, *how, stdin=json.dumps(values or {}))

    def service_url(self, name: str, namespace: str = "default") -> str:
        """There is no DNS, so clients use the cluster IP."""
        spec = self.get("service", name, "--namespace", namespace)["spec"]
        return f"http://{spec['clusterIP']}:{spec['ports'][0]['port']}"

    def start_api_server(self) -> None:
        self._start(components.api_server)
        self._wait(components.api_server, lambda: self.kubectl("get", "--raw=/readyz"))

    def stop_api_server(self) -> None:
        self._stop(components.api_server)

    def start_prometheus(self) -> None:
        (self.layout.state / "prometheus.yaml").write_text(components.prometheus_config(self.layout))
        self._start(components.prometheus)
        self._wait(components.prometheus, lambda: self.query("vector(1)"))

    def query(self, expression: str) -> list[dict[str, Any]]:
        """The series that Prometheus gives for an expression now."""
        url = f"{self.prometheus_url}/api/v1/query"
        answer = httpx.post(url, data={"query": expression}, trust_env=False, timeout=30).json()
        if answer["status"] != "success":
            raise ToolError(f"Prometheus refused `{expression}`: {answer['error']}")
        return list(answer["data"]["result"])

    def _prepare_folder(self) -> None:
        layout = self.layout
        programs = layout.folder / "bin"
        for folder in (layout.state, layout.logs, layout.pods, programs):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(mode=0o700, parents=True)
        for name in ("kubectl", "helm"):
            (programs / name).symlink_to(program(name))
        token = secrets.token_hex()
        layout.token.write_text(token)
        (layout.state / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        layout.write_kubeconfig(layout.kubeconfig, token)
        layout.stand_ins.write_text("{}")

    def _log(self, component: Component) -> Path:
        return self.layout.logs / f"{component.__name__}.log"

    def _start(self, component: Component) -> None:
        with self._log(component).open("ab") as log:
            self._processes[component] = subprocess.Popen(
                component(self.layout),
                cwd=self.layout.state,
                env=os.environ | {"PYTHONPATH": str(ROOT)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=functools.partial(end_with_parent, _stop_signal(component)),
            )

    def _stop(self, component: Component) -> None:
        process = self._processes.pop(component)
        process.send_signal(_stop_signal(component))
        process.wait()

    def _wait(self, component: Component, works: Callable[[], object]) -> None:
        process = self._processes[component]
        wait_for(lambda: process.poll() is not None or works(), f"the start of {self._log(component)}")
        if process.poll() is not None:
            raise ToolError(
                f"{component.__name__} ended at once:\n{self._log(component).read_text()[-2000:]}"
            )


def _stop_signal(component: Component) -> signal.Signals:
    """Only the node has something to clean up. The API server would spend a minute on its watches."""
    return signal.SIGTERM if component is components.node else signal.SIGKILL
