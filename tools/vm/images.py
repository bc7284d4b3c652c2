"""Builds images with buildah, which needs no daemon and no registry, and writes each to a disk."""

import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools.programs import ROOT, output

RELEASED_COMMIT = "30120ec"
GUEST = Path(__file__).parent / "guest"
_BASE = "localhost/debian:bookworm"


@dataclass(frozen=True)
class Image:
    disk: Path
    """An ext4 file system that holds the image's files."""
    config: dict[str, Any]
    """Its user, environment, entry point and volumes."""


class Builder:
    """Keeps layers and disks in `folder`, so that a second run rebuilds only what changed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        storage = [f"--root={folder / 'layers'}", f"--runroot={folder / 'run'}", "--storage-driver=overlay"]
        self._buildah = ["buildah", *storage]

    def guest(self) -> Image:
        self._build("guest", GUEST, [])
        return self._on_disk("guest", "16G")

    def lorakeet(self, target: str, released: bool = False) -> Image:
        """One of the Dockerfile's targets, from the working tree or from the released commit."""
        name = f"{target}-{RELEASED_COMMIT}" if released else target
        if not (released and self._has(f"localhost/{name}")):
            with tempfile.TemporaryDirectory() as scratch:
                context = released_tree(Path(scratch)) if released else ROOT
                self._build(name, context, [f"--target={target}", *_pip_options(Path(scratch))])
        return self._on_disk(name, "4G")

    def _has(self, image: str) -> bool:
        return bool(self._run("images", "--quiet", f"--filter=reference={image}"))

    def _build(self, name: str, context: Path, options: list[str]) -> None:
        self._ensure_base()
        print(f"Building the image {name}", file=sys.stderr)
        how = ["--layers", "--isolation=chroot", "--pull-never", f"--build-arg=BASE={_BASE}"]
        self._run("build", *how, *options, f"--tag={name}", context)

    def _on_disk(self, name: str, disk_size: str) -> Image:
        built = json.loads(self._run("inspect", "--type=image", name))
        disk = self.folder / f"{name}.{built['FromImageID'][:12]}.ext4"
        if not disk.exists():
            for old in self.folder.glob(f"{name}.*.ext4"):
                old.unlink()
            self._write_disk(name, disk, disk_size)
        return Image(disk, built["OCIv1"]["config"])

    def _write_disk(self, name: str, disk: Path, size: str) -> None:
        container = self._run("from", "--pull-never", name).strip()
        partial = disk.with_suffix(".partial")
        # The mount lasts only as long as this shell.
        script = 'disk=$1 size=$2; shift 2; mke2fs -qF -t ext4 -O ^has_journal -d "$("$@")" "$disk" "$size"'
        try:
            _unshared("sh", "-c", script, "sh", partial, size, *self._buildah, "mount", container)
        finally:
            self._run("rm", container)
        partial.rename(disk)

    def _ensure_base(self) -> None:
        """Debian's base image is debootstrap's `minbase`, and so is this one."""
        if self._has(_BASE):
            return
        print("Making a Debian base image", file=sys.stderr)
        archive = self.folder / "base.tar"
        _unshared("mmdebstrap", "--variant=minbase", "bookworm", archive)
        container = self._run("from", "scratch").strip()
        self._run("add", container, archive, "/")
        self._run("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        self._run("commit", "--rm", container, _BASE)
        archive.unlink()

    def _run(self, *arguments: str | Path) -> str:
        return _unshared(*self._buildah, *arguments)


def released_tree(scratch: Path) -> Path:
    """Unpacks the released commit under this folder."""
    archive, tree = scratch / "released.tar", scratch / "released"
    output(["git", "archive", f"--output={archive}", RELEASED_COMMIT], cwd=ROOT)
    tree.mkdir()
    output(["tar", "--extract", f"--file={archive}"], cwd=tree)
    return tree


def _unshared(*command: str | Path) -> str:
    """Runs in a mount namespace of its own, so that not even a killed build leaves a mount behind."""
    return output(["unshare", "--mount", *command])


def _pip_options(scratch: Path) -> list[str]:
    """Lends the build this machine's PIP_INDEX_URL and PIP_CERT, and a CPU torch in PIP_FIND_LINKS."""
    settings, options = ["[global]"], [f"--volume={scratch / 'pip.conf'}:/etc/pip.conf:ro"]
    if index := os.environ.get("PIP_INDEX_URL"):
        settings.append(f"index-url = {index}")
    if certificate := os.environ.get("PIP_CERT"):
        settings.append("cert = /run/pip.crt")
        options.append(f"--volume={certificate}:/run/pip.crt:ro")
    wheels = Path(os.environ.get("PIP_FIND_LINKS", scratch))
    if any(wheels.glob("torch-*+cpu-*.whl")):
        settings.append("find-links = /run/wheels")
        options += [f"--volume={wheels}:/run/wheels:ro", "--build-arg=TORCH_CPU_INDEX=file:///run/wheels"]
    (scratch / "pip.conf").write_text("\n".join(settings))
    return options
