"""`lorakeet-operator`, with its service account as a kubelet hands it over: as two files and two variables.

The local node hands over a kubeconfig, which would leave the way that real pods log in untried.
"""

import json
import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

from lorakeet_operator import cli


def mount_service_account(path):
    from kubernetes.aio.config import incluster_config as ours
    from kubernetes.config import incluster_config as kopfs

    config = json.loads(path.read_text())
    cluster, token = config["clusters"][0]["cluster"], path.with_name("token")
    token.write_text(config["users"][0]["user"]["token"])
    server = urlsplit(cluster["server"])
    os.environ.update(
        KUBERNETES_SERVICE_HOST=server.hostname,
        KUBERNETES_SERVICE_PORT=str(server.port),
    )
    for loader in (ours, kopfs):
        loader.SERVICE_TOKEN_FILENAME = str(token)
        loader.SERVICE_CERT_FILENAME = cluster["certificate-authority"]


if __name__ == "__main__":
    if sys.argv[1] == "run":
        # The clients read this variable as they are imported.
        kubeconfig, os.environ["KUBECONFIG"] = Path(os.environ["KUBECONFIG"]), os.devnull
        mount_service_account(kubeconfig)
    cli.main()
