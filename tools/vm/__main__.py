"""Builds the images, boots the node, runs one command with KUBECONFIG set, and stops everything."""

import argparse
import fcntl
import os
import platform
import shutil
import subprocess
import sys

from tools.programs import ROOT, ToolError
from tools.vm.cluster import VmCluster
from tools.vm.images import Builder

FOLDER = ROOT / ".node"
_DEBIAN_PACKAGES = {
    "buildah": "buildah",
    "mke2fs": "e2fsprogs",
    "mmdebstrap": "mmdebstrap",
    "qemu-system-x86_64": "qemu-system-x86",
    "socat": "socat",
}


def check_machine() -> None:
    if missing := [package for name, package in _DEBIAN_PACKAGES.items() if not shutil.which(name)]:
        raise ToolError(f"the node needs more programs: apt-get install {' '.join(missing)}")
    if platform.machine() != "x86_64" or os.geteuid() != 0:
        raise ToolError("the node's images are built in a chroot, which needs root on an x86-64 machine")


def run(command: list[str], tag: str) -> int:
    builder = Builder(FOLDER / "images")
    guest, images = builder.guest(), {}
    for target in ("operator", "server-cpu"):
        images[f"lorakeet-{target}:{tag}"] = builder.lorakeet(target)
        images[f"lorakeet-{target}:released"] = builder.lorakeet(target, released=True)
    print(f"Booting the node. Logs are in {FOLDER / 'logs'}", file=sys.stderr)
    with VmCluster(FOLDER, guest, images) as cluster:
        path = {"PATH": f"{FOLDER / 'bin'}:{os.environ['PATH']}"}
        return subprocess.run(command, env=cluster.environment | path).returncode


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.vm", description=__doc__)
    parser.add_argument("--tag", default="dev", help="of the images that are built from the working tree")
    parser.add_argument("command", nargs="+", help="after --, such as bash")
    arguments = parser.parse_args()
    try:
        check_machine()
        (FOLDER / "images").mkdir(parents=True, exist_ok=True)
        with (FOLDER / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            sys.exit(run(arguments.command, arguments.tag))
    except (ToolError, TimeoutError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
