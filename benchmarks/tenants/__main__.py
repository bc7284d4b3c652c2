"""Tenants' shares, limits and cost: `python -m benchmarks.tenants weights|limits|cost`.

The servers are the real command with a tiny model, and get their tenants as the operator sends them.
"""

import argparse
import os
import tempfile
from pathlib import Path

import uvloop

from benchmarks.tenants import cost, limits, weights
from benchmarks.tenants.pods import Pods

PARTS = {"weights": weights.measure, "limits": limits.measure, "cost": cost.measure}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", choices=PARTS, nargs="+")
    parser.add_argument("--scale", type=float, default=1.0, help="of each part's size")
    args = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores, load average {os.getloadavg()[0]:.1f}")
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            async with Pods(Path(folder)) as pods:
                await PARTS[part](pods, args.scale)


if __name__ == "__main__":
    uvloop.run(main())
