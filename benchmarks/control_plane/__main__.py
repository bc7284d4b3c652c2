"""The operator's figures, on the local cluster: `python -m benchmarks.control_plane`."""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.control_plane import failover, fleet, serving, tenants, updates
from tests.operator.tenant import Tenant, install
from tests.support.cluster import LocalCluster

PARTS: dict[str, Callable[[Tenant], None]] = {
    "first-answer": serving.first_answer,
    "roll": serving.roll,
    "failover": failover.measure,
    "200": lambda tenant: fleet.measure(tenant, 200),
    "2000": lambda tenant: fleet.measure(tenant, 2000),
    "tenants": lambda tenant: tenants.measure(tenant, 100, 2000),
    "updates": lambda tenant: updates.measure(tenant, 2000, refresh_seconds=300),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all of them")
    for part in parser.parse_args().part or PARTS:
        print(f"== {part} ({os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f})", flush=True)
        # A cluster for each part, so that the operator's memory is of that part alone.
        with tempfile.TemporaryDirectory() as folder, LocalCluster(Path(folder)) as cluster:
            install(cluster)
            PARTS[part](Tenant(cluster))


if __name__ == "__main__":
    main()
