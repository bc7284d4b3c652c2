"""The local cluster's control plane, with the guest in place of the stand-in node."""

import contextlib
import hashlib
import io
import json
import shutil
import tarfile
from pathlib import Path
from typing import Any, Self

from tools.local_cluster import components
from tools.local_cluster.cluster import Cluster
from tools.local_cluster.layout import API_PORT, KUBELET_PORT, Layout
from tools.programs import output, program
from tools.vm.images import GUEST, Image
from tools.waiting import wait_for

_API_IN_GUEST = "10.0.2.100"
_FAST = "mitigations=off init_on_alloc=0 audit=0 apparmor=0 norandmaps"
"""Kernel options. With fixed addresses, QEMU translates a library once and not for each process."""
_VOLUMES = 4
"""The folders that the guest's init makes under /srv."""


class VmCluster(Cluster):
    """`images` are already on the node, under the names that are their keys."""

    def __init__(self, folder: Path, guest: Image, images: dict[str, Image]) -> None:
        super().__init__(folder)
        self._guest, self._images = guest, images

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._prepare_folder()
            for component in (components.etcd, api_server):
                self._start(component)
            self._wait(api_server, lambda: self.kubectl("get", "--raw=/readyz"))
            self._write_boot_files()
            for component in (controller_manager, components.scheduler, self.guest):
                self._start(component)
            self.kubectl("create", "--filename=-", stdin=json.dumps(_volumes()))
            wait_for(self._has_booted, f"the node, whose console is in {self._log(self.guest)}", 600, 2)
            self._wait(self.guest, self._node_is_ready)
            on_failure.pop_all()
        return self

    def guest(self, layout: Layout) -> list[str]:
        # `restrict` leaves the guest no way out but the API server's port, and no way in but the kubelet's.
        network = [
            "user,model=virtio-net-pci,restrict=on,ipv6=off",
            f"guestfwd=tcp:{_API_IN_GUEST}:{API_PORT}-cmd:socat - TCP:{layout.address}:{API_PORT}",
            f"hostfwd=tcp:{layout.address}:{KUBELET_PORT}-10.0.2.15:{KUBELET_PORT}",
        ]
        # The node is named by the forwarded address, which is how the API server finds the kubelet.
        kernel = (
            f"root=/dev/nvme0n1 rw console=ttyS0 loglevel=0 panic=-1 ipv6.disable=1 {_FAST} "
            f"NODE_NAME={layout.address} init=/bin/sh -- "
            '-c "mount -t devtmpfs dev /dev && mount -t ext4 /dev/nvme0n2 /mnt && exec /mnt/init"'
        )
        command = [
            *("qemu-system-x86_64", "-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio"),
            *("-accel", "tcg,thread=multi", "-cpu", "Westmere", "-smp", "2", "-m", "5G"),
            *("-kernel", "vmlinuz", "-append", kernel, "-nic", ",".join(network)),
            *("-device", "nvme,serial=boot"),
            *_drive("root", self._guest.disk, "nvme-ns"),
            *_drive("files", layout.state / "files.ext4", "nvme-ns"),
        ]
        for index, image in enumerate(self._images.values()):
            command += _drive(f"image{index}", image.disk, f"virtio-blk-pci,serial=image{index}")
        return command

    def _write_boot_files(self) -> None:
        layout = self.layout
        output(["debugfs", "-R", "dump /vmlinuz vmlinuz", self._guest.disk], cwd=layout.state)
        files = shutil.copytree(GUEST, layout.state / "files")
        for name in ("kubelet", "kube-proxy", "coredns"):
            shutil.copy(program(name), files)
        shutil.copy(layout.certificate, files / "ca.crt")
        config = json.loads(layout.kubeconfig.read_text())
        config["clusters"][0]["cluster"] = {
            "server": f"https://{_API_IN_GUEST}:{API_PORT}",
            "certificate-authority": "/mnt/ca.crt",
        }
        (files / "kubeconfig").write_text(json.dumps(config))
        stubs = {"pause:local": ("pause", {"Entrypoint": ["/catatonit", "-P"], "User": "65535:65535"})}
        for index, (name, image) in enumerate(self._images.items()):
            stubs[name] = (f"image{index}", image.config)
        (files / "images.tar").write_bytes(_stub_images(stubs))
        output(["mke2fs", "-q", "-t", "ext4", "-d", files, layout.state / "files.ext4", "512M"])
        shutil.rmtree(files)

    def _has_booted(self) -> bool:
        return self._processes[self.guest].poll() is not None or bool(self.get("nodes")["items"])

    def _node_is_ready(self) -> bool:
        return not self.get("node", self.layout.address)["spec"].get("taints")


def api_server(layout: Layout) -> list[str]:
    flags = {
        "advertise-address": _API_IN_GUEST,
        "endpoint-reconciler-type": "lease",
        "service-cluster-ip-range": "10.96.0.0/16",
        "kubelet-preferred-address-types": "Hostname",
    }
    return _with_flags(components.api_server(layout), flags)


def controller_manager(layout: Layout) -> list[str]:
    return _with_flags(components.controller_manager(layout), {"controllers": "*"})


def _with_flags(command: list[str], flags: dict[str, str]) -> list[str]:
    kept = [word for word in command if word.removeprefix("--").partition("=")[0] not in flags]
    return kept + [f"--{name}={value}" for name, value in flags.items()]


def _drive(name: str, disk: Path, device: str) -> list[str]:
    """The guest's writes go to a temporary file, so every boot starts afresh."""
    path = str(disk).replace(",", ",,")
    drive = f"id={name},file={path},format=raw,if=none,snapshot=on"
    return ["-drive", drive, "-device", f"{device},drive={name}"]


def _volumes() -> dict[str, Any]:
    spec = {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"]}
    items = [
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": f"srv-{index}"},
            "spec": spec | {"hostPath": {"path": f"/srv/{index}"}},
        }
        for index in range(_VOLUMES)
    ]
    return {"apiVersion": "v1", "kind": "List", "items": items}


def _stub_images(stubs: dict[str, tuple[str, dict[str, Any]]]) -> bytes:
    """An archive as `docker save` writes. Each image's only file, /disk, names the disk with its files."""
    files, manifest = {}, []
    for name, (disk, config) in stubs.items():
        layer = files[f"{disk}.tar"] = _tar({"disk": disk.encode()})
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
        whole = {"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs}
        files[f"{disk}.json"] = json.dumps(whole).encode()
        manifest.append({"Config": f"{disk}.json", "RepoTags": [name], "Layers": [f"{disk}.tar"]})
    return _tar(files | {"manifest.json": json.dumps(manifest).encode()})


def _tar(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
