"""The local node: what a kubelet, kube-proxy and a volume provisioner do, with processes and folders.

The real ones rewrite kernel settings, cgroups and firewall rules for the whole machine. This one
gives each pod a loopback address and a folder, and runs its commands from this Python environment.
"""

from typing import Any

Json = dict[str, Any]
"""A Kubernetes object, or a part of one, as the API server sends it."""
