"""What the kernel lets this process use: CPU time and memory, under cgroup v1 or v2.

A container sees every core of its node, so `os.cpu_count()` says nothing of its share. A limit may
stand on the process's own cgroup or on any ancestor, and may change, so each call reads the files anew.
"""

import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# cgroup v1 writes "no limit" as the largest multiple of the page size.
_NO_MEMORY_LIMIT = 2**62


@dataclass(frozen=True)
class Throttling:
    """Counters of the cgroup with the tightest quota, since it was made."""

    periods: int = 0
    throttled_periods: int = 0
    throttled_seconds: float = 0.0


class Cgroup:
    """The cgroups of the process whose folder in /proc is given."""

    def __init__(self, process: Path = Path("/proc/self")) -> None:
        memberships, mounts = _read(process / "cgroup"), _read(process / "mountinfo")
        self._cpu = _cgroup_and_ancestors("cpu", memberships, mounts)
        self._memory = _cgroup_and_ancestors("memory", memberships, mounts)

    def cores(self) -> float:
        """The least of the quotas and the affinity mask."""
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return float(min([allowed, *self._quotas().values()]))

    def throttling(self) -> Throttling:
        quotas = self._quotas()
        if not quotas:
            return Throttling()
        words = _read(min(quotas, key=quotas.__getitem__) / "cpu.stat").split()
        stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        seconds = stat.get("throttled_usec", 0) / 1e6 + stat.get("throttled_time", 0) / 1e9
        return Throttling(stat.get("nr_periods", 0), stat.get("nr_throttled", 0), seconds)

    def memory_limit_bytes(self) -> int | None:
        texts = [_read(f / "memory.max") or _read(f / "memory.limit_in_bytes") for f in self._memory]
        return min((int(t) for t in texts if t.isdigit() and int(t) < _NO_MEMORY_LIMIT), default=None)

    def _quotas(self) -> dict[Path, float]:
        quotas = {}
        for folder in self._cpu:
            quota, _, period = _read(folder / "cpu.max").partition(" ")
            quota = quota or _read(folder / "cpu.cfs_quota_us")
            if quota.isdigit():
                quotas[folder] = int(quota) / int(period or _read(folder / "cpu.cfs_period_us"))
        return quotas


def _cgroup_and_ancestors(controller: str, memberships: str, mounts: str) -> list[Path]:
    """The folder of the process's cgroup, then those of the ancestors that it can see."""
    paths = {}
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    # Where both versions are mounted, a controller that v1 lists belongs to v1.
    is_v1 = controller in paths
    own = paths.get(controller if is_v1 else "")
    if own is None:
        return []
    for line in mounts.splitlines():
        mount, _, filesystem = line.partition(" - ")
        root, point = mount.split()[3:5]
        kind, *_, options = filesystem.split()
        if (kind == "cgroup" and controller in options.split(",")) if is_v1 else kind == "cgroup2":
            # A container may be given its own cgroup as the mount's root, under any name.
            inner = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            return [Path(point, part) for part in (inner, *inner.parents)]
    return []


def _read(path: Path) -> str:
    """A file that is absent sets no limit."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
