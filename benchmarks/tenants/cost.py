"""What 100 tenants with 2,000 adapters add to a request, in the server's CPU time."""

import asyncio
import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.tenants.pods import Pods, tenant
from lorakeet.common.catalog import Entry

TENANTS, ADAPTERS, CLIENTS, ROUNDS = 100, 2000, 32, 5


async def measure(pods: Pods, scale: float) -> None:
    leader, follower = (pods.start(paced=True) for _ in range(2))
    names, entries = [f"team-{number}" for number in range(TENANTS)], []
    for number in range(max(TENANTS, int(min(1, scale) * ADAPTERS))):
        (folder := pods.folder / f"adapters/{number}").mkdir(parents=True)
        (folder / "adapter_config.json").write_text("{}")
        (folder / "adapter_model.safetensors").write_text(str(number))
        owner = names[number % TENANTS]
        entries.append(Entry(name=f"{owner}/{number}", stable=await pods.admit(str(number)), tenant=owner))
    print(f"{TENANTS} tenants, {len(entries):,} adapters")
    limited = [tenant(name, concurrent_requests=64, tokens_per_minute=10**6) for name in names]
    cases = {
        "No tenants": (None, leader),
        "Tenants": ([tenant(name) for name in names], leader),
        "Both limits, on the pod that keeps the ledger": (limited, leader),
        "No tenants, on the other pod": (None, follower),
        "Both limits, on the other pod": (limited, follower),
    }
    times: dict[str, list[float]] = {case: [] for case in cases}
    for _ in range(1 + max(1, int(scale * ROUNDS))):
        for case, (tenants, server) in cases.items():
            await pods.publish(tenants, entries)
            await asyncio.sleep(1)
            times[case].append(await _cpu_per_request(pods, server, entries))
    baseline = times["No tenants"]
    for case, own in times.items():
        baseline = own if case.startswith("No tenants") else baseline
        added = statistics.median(one - base for one, base in zip(own[1:], baseline[1:], strict=True))
        print(f"{case}: {statistics.median(own[1:]) * 1e6:.0f} us a request, {added * 1e6:+.0f}")

    started = time.perf_counter()
    await pods.publish([*limited, tenant("new")], entries)
    assert await pods.complete(follower, "new", 1, 1) == 200
    print(
        f"A new tenant is served by both pods {time.perf_counter() - started:.2f} s after its catalog is made"
    )
    before = _cpu_seconds(pods)
    sizes = [len(follower.http.get("/metrics").content) for _ in range(100)]
    print(f"/metrics: {sizes[0] / 1000:.0f} kB, {(_cpu_seconds(pods) - before) * 10:.1f} ms of CPU")


async def _cpu_per_request(pods: Pods, server: Any, entries: list[Entry]) -> float:
    """Calls each adapter once, for one token. Both pods' front ends count."""
    queue, before = iter(entries), _cpu_seconds(pods)

    async def client() -> None:
        for entry in queue:
            assert await pods.complete(server, entry.tenant, 8, 1, model=entry.name) == 200

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return (_cpu_seconds(pods) - before) / len(entries)


def _cpu_seconds(pods: Pods) -> float:
    tasks = [task for server in pods.servers for task in Path(f"/proc/{server.process.pid}/task").iterdir()]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9
