"""Thousands of adapters on real servers of a tiny model: following their sources, and a change of base."""

import json
import shutil
import time

import psutil

from benchmarks.control_plane.fleet import rest
from lorakeet_operator import kinds
from tests.operator.tenant import Tenant, adapter, deployment
from tests.support import tiny
from tests.support.cluster import condition, wait_for


def measure(tenant: Tenant, count: int, refresh_seconds: int) -> None:
    model = tiny.save_model(tenant.files / "model")
    tiny.save_model(tenant.files / "next-model", seed=1)
    first = tiny.save_adapter(tenant.files / "first", model)
    config = json.loads((first / "adapter_config.json").read_text())
    tenant.apply(deployment(image=None, routing=None, cpu="1"))
    tenant.deployment()
    for index in range(count):
        # Another alpha makes another revision, so that no check is spared by an earlier one.
        folder = shutil.copytree(first, tenant.files / f"a{index}")
        (folder / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": index + 1}))
        tenant.api.post(kinds.ADAPTER.path(tenant.namespace), json=adapter(f"a{index}")).raise_for_status()

    def all_ready() -> None:
        wait_for(
            lambda: tenant.operator_metric("lorakeet_operator_adapters", state="ready") == count, timeout=1800
        )

    def server_cpu_seconds() -> float:
        return sum(psutil.Process(pid).cpu_times()[:2])

    def all_followed() -> bool:
        return all(condition(each, "Following") for each in tenant.every(kinds.ADAPTER))

    def rest_with_server(seconds: int) -> None:
        started, cpu = time.monotonic(), server_cpu_seconds()
        rest(tenant, seconds)
        share = (server_cpu_seconds() - cpu) / (time.monotonic() - started)
        print(f"the server's front end: {share:.1%} of a core")

    all_ready()
    (old,) = tenant.pods()
    pid = tenant.cluster.pid(old, tenant.namespace)
    print(f"{count} adapters, none followed")
    rest_with_server(60)
    for index in range(count):
        tenant.patch(kinds.ADAPTER, f"a{index}", spec={"refreshSeconds": refresh_seconds})
    wait_for(all_followed, timeout=1800, interval=5)
    print(f"{count} adapters, each followed every {refresh_seconds} s")
    rest_with_server(refresh_seconds)

    template = tenant.get(kinds.DEPLOYMENT)["spec"]["template"]
    with tenant.traffic("a0", tokens=8, stream=True) as outcomes:
        started = time.monotonic()
        tenant.patch(kinds.INFERENCE_DEPLOYMENT, "base", spec={"model": {"source": "pvc://files/next-model"}})
        wait_for(lambda: tenant.get(kinds.DEPLOYMENT)["spec"]["template"] != template, timeout=1800)
        print(f"a change of base: checked by one pod, and begun, in {time.monotonic() - started:.1f} s")
        wait_for(lambda: tenant.get(kinds.POD, old) is None, timeout=1800)
        all_ready()
    print(f"through the roll: {outcomes.total()} streams, {outcomes.total() - outcomes[200]} failed")
