"""From a container's spec to the command line and environment of a process on this machine."""

import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tools.local_cluster.node import Json
from tools.local_cluster.node.sources import ContainerWaitingError, Sources, downward

# Inherited from the host: the proxy and CA settings needed to reach the model hub.
_INHERITED = re.compile(
    r"HOME|LANG|PYTHONPYCACHEPREFIX|HF_HUB_.*|HF_ENDPOINT|SSL_CERT_.*|.*_CA_BUNDLE|(?i:(https|no)_proxy)"
)


def expand(text: str, variables: dict[str, str]) -> str:
    """Kubernetes' rule: `$(NAME)` is replaced if NAME is known, and `$$` is one dollar sign."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text)


@dataclass(frozen=True)
class Root:
    """A folder that stands for a container's `/`, with a link at each mount path."""

    folder: Path
    mount_paths: Iterable[str]

    def rewrite(self, text: str) -> str:
        """Moves paths in or under a mount, and the folders that hold mounts, into this root."""
        mounts = {PurePosixPath(path) for path in self.mount_paths}
        holders = {parent for mount in mounts for parent in mount.parents if parent.name}

        def move(found: re.Match[str]) -> str:
            path = PurePosixPath(found[0])
            inside = path in holders or any(path.is_relative_to(mount) for mount in mounts)
            return f"{self.folder}{found[0]}" if inside else found[0]

        return re.sub(r"(?<![\w/.@-])/[\w/.@-]+", move, text)

    def path(self, inside: str) -> Path:
        return self.folder / inside.lstrip("/")


def variables(pod: Json, container: Json, sources: Sources) -> dict[str, str]:
    """The environment as the kubelet would build it."""
    found: dict[str, str] = {}
    if pod["spec"]["enableServiceLinks"]:
        for service in sources.services.within(pod["metadata"]["namespace"]):
            found |= _service_links(service)
    for whole in container.get("envFrom", []):
        kind = "secret" if "secretRef" in whole else "configMap"
        data = sources.read(kind, pod, whole[f"{kind}Ref"])
        found |= {whole.get("prefix", "") + key: value.decode() for key, value in data.items()}
    for variable in container.get("env", []):
        name, source = variable["name"], variable.get("valueFrom")
        if source is None:
            found[name] = expand(variable.get("value", ""), found)
        elif reference := source.get("secretKeyRef") or source.get("configMapKeyRef"):
            kind = "secret" if "secretKeyRef" in source else "configMap"
            if data := sources.read(kind, pod, reference, [reference["key"]]):
                found[name] = data[reference["key"]].decode()
        else:
            found[name] = downward(pod, source, container["name"])
    return found


def _service_links(service: Json) -> dict[str, str]:
    name, spec = service["metadata"]["name"].upper().replace("-", "_"), service["spec"]
    if spec.get("clusterIP", "None") == "None" or name == "KUBERNETES":
        return {}
    host, port = spec["clusterIP"], str(spec["ports"][0]["port"])
    return {
        f"{name}_SERVICE_HOST": host,
        f"{name}_SERVICE_PORT": port,
        f"{name}_PORT": f"tcp://{host}:{port}",
    }


def environment(own: dict[str, str], root: Root, address: str, kubeconfig: Path) -> dict[str, str]:
    """The container's variables, plus those needed because it runs without Linux namespaces."""
    return (
        {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
        | {name: root.rewrite(value) for name, value in own.items()}
        | {"LORAKEET_HOST": address, "KUBECONFIG": str(kubeconfig)}
    )


def command(container: Json, own: dict[str, str], root: Root, stand_ins: dict[str, list[str]]) -> list[str]:
    """Nothing is pulled: the program comes from PATH, unless a test gave the image a stand-in for it."""
    image = container["image"]
    program, *words = container.get("command") or [None]
    arguments = [root.rewrite(expand(word, own)) for word in words + container.get("args", [])]
    if image in stand_ins:
        return stand_ins[image] + arguments
    if program is None or re.match(r"[^/]+\.invalid/", image):
        raise ContainerWaitingError("ImagePullBackOff", f'Back-off pulling image "{image}"')
    return [root.rewrite(expand(program, own)), *arguments]
