"""Programs that development needs, installed under `.tools/` on first use and without root.

make runs this before there is an environment, so it imports the standard library alone.
"""

import fcntl
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"

PACKAGES = {
    "etcd": "etcd>=3.4.16",
    "helm": "kubernetes-helm=4",
    "kube-apiserver": "kubernetes-server=1.34",
    "kube-controller-manager": "kubernetes-server=1.34",
    "kube-scheduler": "kubernetes-server=1.34",
    "kubectl": "kubernetes-client=1.34",
    "oras": "oras>=1.2",
    "otel-tui": "otel-tui>=0.7",
    "prometheus": "prometheus>=2.34",
    "weed": "seaweedfs=4",
}
# Only `make test-node` needs these, and it runs them only inside its virtual machine.
NODE_PACKAGES = {
    "coredns": "coredns>=1.8.4",
    "kube-proxy": "kubernetes-server=1.34",
    "kubelet": "kubernetes-server=1.34",
}
AZURITE = "azurite@3.35.0"


class ToolError(Exception):
    """Something that the developer can put right; the message says how."""


def program(name: str) -> Path:
    """The path of a program from conda-forge. Safe to call from several processes at once."""
    package = (PACKAGES | NODE_PACKAGES)[name]
    prefix = TOOLS / package.replace(">=", "-").replace("=", "-")
    _once(prefix, lambda: _install_from_conda_forge(package, prefix))
    return prefix / "bin" / name


def promtool() -> Path:
    """conda-forge's Prometheus comes without it, so it is taken from PATH or from Debian's package."""
    return _from_path_or_debian("promtool", package="prometheus")


def docker_registry() -> Path:
    """CNCF Distribution, the reference OCI registry. conda-forge has none."""
    return _from_path_or_debian("docker-registry", package="docker-registry")


def azurite() -> Path:
    """Microsoft's emulator of Azure Blob Storage, from npm."""
    prefix = TOOLS / AZURITE.replace("@", "-")
    _once(prefix, lambda: _install_from_npm(AZURITE, prefix))
    return prefix / "node_modules/.bin/azurite-blob"


def _from_path_or_debian(name: str, package: str) -> Path:
    if found := shutil.which(name):
        return Path(found)
    prefix = TOOLS / name
    _once(prefix, lambda: _unpack_from_debian(package, prefix))
    return prefix / "usr/bin" / name


def _once(prefix: Path, install: Callable[[], None]) -> None:
    finished = prefix / ".installed"
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            shutil.rmtree(prefix, ignore_errors=True)
            install()
            finished.touch()


def _unpack_from_debian(package: str, prefix: Path) -> None:
    if not shutil.which("apt-get"):
        raise ToolError(
            f"install {package} with your system's package manager: there is no apt-get to fetch it"
        )
    print(f"Unpacking {package} from Debian's packages", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        # Package lists of its own, since only root may refresh the system's.
        apt: list[str | Path] = ["apt-get", "-o", f"Dir::State::Lists={folder}", "-o", f"Dir::Cache={folder}"]
        output([*apt, "update"])
        output([*apt, "download", package], cwd=folder)
        output(["dpkg-deb", "--extract", next(Path(folder).glob("*.deb")), prefix])


def _install_from_npm(package: str, prefix: Path) -> None:
    if not shutil.which("npm"):
        raise ToolError(f"{package} comes from npm, which needs Node.js 20 or later on PATH")
    print(f"Installing {package} from npm", file=sys.stderr)
    output(["npm", "install", "--prefix", prefix, "--ignore-scripts", "--no-audit", "--no-fund", package])


def _install_from_conda_forge(package: str, prefix: Path) -> None:
    installer = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if installer is None:
        raise ToolError(
            f"{package} comes from conda-forge, which needs micromamba, mamba or conda on PATH: see "
            "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
        )
    print(f"Installing {package} from conda-forge", file=sys.stderr)
    channel = ["--override-channels", "--channel", "conda-forge"]
    output([installer, "create", "--yes", "--quiet", "--prefix", prefix, *channel, package])


def output(
    command: list[str | Path],
    stdin: str = "",
    env: dict[str, str] | None = None,
    cwd: str | Path | None = None,
) -> str:
    """Runs a command to its end. A failure raises with what the command said."""
    done = subprocess.run(command, input=stdin, env=env, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise ToolError(f"`{' '.join(map(str, command))}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout


if __name__ == "__main__":
    try:
        for name in PACKAGES:
            program(name)
        if "--for-tests" in sys.argv:
            for install in promtool, docker_registry, azurite:
                install()
    except ToolError as error:
        sys.exit(str(error))
