"""The processes that a server has started."""

import os
from pathlib import Path


def children(pid):
    try:
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    except (FileNotFoundError, ProcessLookupError):
        return []


def descendants(pid):
    return [each for child in children(pid) for each in (child, *descendants(child))]


def command_line(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes()


def engine_of(server):
    (child,) = (pid for pid in children(server.process.pid) if b"engine.process" in command_line(pid))
    return child


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def _stat(pid):
    """The fields of /proc/PID/stat from the third on, or zeros once the process is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return ["0"] * 20


def cpu_seconds(pid):
    return sum(map(int, _stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def is_niced(pid):
    return int(_stat(pid)[16]) > os.nice(0)
