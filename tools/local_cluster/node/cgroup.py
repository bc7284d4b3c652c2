"""A container's CPU limit, as a new child of this process's own cgroup. No other cgroup is touched."""

import asyncio
import contextlib
import logging
import os
from pathlib import Path

from kubernetes.utils.quantity import parse_quantity

log = logging.getLogger(__name__)
_PERIOD_MICROSECONDS = 100_000


class Cgroup:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    async def create(cls, name: str, cpu: str) -> "Cgroup | None":
        """None where this user may not make one; the container then runs with no limit."""
        cgroup = cls(_own_folder() / name)
        try:
            cgroup._folder.mkdir(exist_ok=True)
            cgroup.limit(cpu)
        except OSError as error:
            log.info("%s runs without its CPU limit: %s", name, error)
            await cgroup.remove()
            return None
        return cgroup

    def limit(self, cpu: str) -> None:
        quota = int(parse_quantity(cpu) * _PERIOD_MICROSECONDS)
        v1 = self._folder / "cpu.cfs_quota_us"
        # "r+" creates nothing, so a folder that is no cgroup is an error.
        with (v1 if v1.exists() else self._folder / "cpu.max").open("r+") as file:
            file.write(str(quota))

    def join(self) -> None:
        (self._folder / "cgroup.procs").write_text(str(os.getpid()))

    async def remove(self) -> None:
        """Killed processes take a moment to leave."""
        for _ in range(100):
            with contextlib.suppress(OSError):
                self._folder.rmdir()
            if not self._folder.exists():
                return
            await asyncio.sleep(0.05)


def _own_folder() -> Path:
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {name: path.lstrip("/") for _, names, path in lines for name in names.split(",")}
    return Path("/sys/fs/cgroup/cpu", paths["cpu"]) if "cpu" in paths else Path("/sys/fs/cgroup", paths[""])
