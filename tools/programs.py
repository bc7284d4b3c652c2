"""Programs from conda-forge, installed under `.tools/` on first use and without root."""

import fcntl
import shutil
import subprocess
import sys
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
    "prometheus": "prometheus>=2.34",
    "weed": "seaweedfs=4",
}


class ToolError(Exception):
    """Something that the developer can put right; the message says how."""


def program(name: str) -> Path:
    """The path of one of `PACKAGES`' programs. Safe to call from several processes at once."""
    package = PACKAGES[name]
    prefix = TOOLS / package.replace(">=", "-").replace("=", "-")
    finished = prefix / ".installed"
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            _install(package, prefix)
            finished.touch()
    return prefix / "bin" / name


def _install(package: str, prefix: Path) -> None:
    installer = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if installer is None:
        raise ToolError(
            f"{package} comes from conda-forge, which needs micromamba, mamba or conda on PATH: see "
            "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
        )
    print(f"Installing {package} from conda-forge", file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)
    channel = ["--override-channels", "--channel", "conda-forge"]
    output([installer, "create", "--yes", "--quiet", "--prefix", prefix, *channel, package])


def output(command: list[str | Path], stdin: str = "", env: dict[str, str] | None = None) -> str:
    """Runs a command to its end. A failure raises with what the command said."""
    done = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True)
    if done.returncode:
        raise ToolError(f"`{' '.join(map(str, command))}` failed:\n{done.stdout}{done.stderr}")
    return done.stdout
