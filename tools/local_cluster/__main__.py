"""`make cluster-up` and `make cluster-down`: one cluster in `.cluster/`, held by a background process."""

import argparse
import fcntl
import os
import shlex
import signal
import sys
from pathlib import Path
from typing import IO

from tools.local_cluster.cluster import Cluster
from tools.programs import ROOT, ToolError


def is_held(lock: IO[str]) -> bool:
    """Takes the lock if nobody has it. Unlike a process id in a file, a lock cannot go stale."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def up(folder: Path, lock: IO[str]) -> None:
    if is_held(lock):
        print("The cluster is already up.")
    else:
        started, announce = os.pipe()
        if os.fork() == 0:
            hold(folder, lock, announce)
            return
        os.close(announce)
        if not os.read(started, 1):
            sys.exit(1)
    quoted = shlex.quote(str(folder))
    print(f'Use it with: export KUBECONFIG={quoted}/kubeconfig PATH={quoted}/bin:"$PATH"')


def hold(folder: Path, lock: IO[str], announce: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    lock.truncate(0)
    print(os.getpid(), file=lock, flush=True)
    with Cluster(folder) as cluster:
        cluster.start_prometheus()
        cluster.install_chart()
        print(f"The cluster is up, with Prometheus at {cluster.prometheus_url}", flush=True)
        # Let go of the terminal, and of any pipe whose reader waits for `up` to end.
        os.setsid()
        with (cluster.layout.logs / "cluster.log").open("a+") as log:
            for stream in (0, 1, 2):
                os.dup2(log.fileno(), stream)
        os.write(announce, b"!")
        signal.pause()


def down(lock: IO[str]) -> None:
    if is_held(lock):
        lock.seek(0)
        os.kill(int(lock.read()), signal.SIGTERM)
        fcntl.flock(lock, fcntl.LOCK_EX)
    print("The cluster is down.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.local_cluster")
    parser.add_argument("action", choices=["up", "down"])
    parser.add_argument("--folder", type=Path, default=ROOT / ".cluster")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("a+") as lock:
        try:
            up(folder, lock) if arguments.action == "up" else down(lock)
        except ToolError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
