"""Many tenants on one deployment of stand-in servers: how soon each kind of change is served."""

import statistics
import time
from collections.abc import Callable

from benchmarks.control_plane.fleet import CHANGES, rest, settle
from lorakeet_operator import kinds
from lorakeet_operator.resources.fields import Json
from tests.operator.tenant import Tenant, adapter, deployment, keys
from tests.support.cluster import wait_for

PODS = 4


def measure(platform: Tenant, tenants: int, adapters: int) -> None:
    teams = [f"team-{index}" for index in range(tenants)]
    entries: list[Json] = [
        {
            "name": team,
            "namespaces": [team],
            "apiKeysSecretRef": {"name": team},
            "sources": [f"pvc://files/{team}/"],
        }
        for team in teams
    ]
    platform.save("model")
    platform.apply(*({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": team}} for team in teams))
    platform.apply(*(keys(team, f"{team}-key", f"{team}-spare") for team in teams))
    platform.apply(deployment(replicas=PODS, routing=None, cpu="1", tenants=entries))
    platform.deployment()
    pods = [platform.address(pod) for pod in platform.pods()]

    def attach(team: str, name: str) -> None:
        body = adapter(name, f"pvc://files/{team}/{name}", deploymentRef=platform.reference())
        platform.api.post(kinds.ADAPTER.path(team), json=body).raise_for_status()

    for index in range(adapters):
        platform.save(f"{teams[index % tenants]}/a{index // tenants}")
        attach(teams[index % tenants], f"a{index // tenants}")
    wait_for(
        lambda: platform.operator_metric("lorakeet_operator_adapters", state="ready") == adapters, timeout=900
    )
    print(f"{tenants} tenants, {adapters} adapters, {PODS} servers; from the write until every pod obeys it:")

    def timed(title: str, change: Callable[[str], object], model: str, key: str, status: int) -> None:
        settle(platform)
        times = []
        for team in teams[:CHANGES]:

            def obeyed(team: str = team) -> set[bool]:
                asked = (platform.ask(f"{team}/{model}", pod, 0, f"{team}-{key}") for pod in pods)
                return {answer.status_code == status for answer in asked}

            assert obeyed() == {False}
            started = time.monotonic()
            change(team)
            wait_for(lambda: obeyed() == {True}, title, interval=0.05)
            times.append(time.monotonic() - started)
        print(f"  {title}: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")

    def withdraw_key(team: str) -> None:
        platform.patch(kinds.SECRET, team, data={"key-1": None})

    def withdraw_grant(team: str) -> None:
        entries[teams.index(team)]["namespaces"] = []
        platform.patch(kinds.INFERENCE_DEPLOYMENT, "base", spec={"tenants": entries})

    for team in teams[:CHANGES]:
        platform.save(f"{team}/new")
    timed("a new adapter", lambda team: attach(team, "new"), "new", "key", 200)
    rest(platform)
    timed("a key withdrawn", withdraw_key, "a0", "spare", 401)
    timed("a grant withdrawn", withdraw_grant, "a0", "key", 404)
