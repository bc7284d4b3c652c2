"""A real S3 server, seaweedfs, on free loopback ports.

    with S3(folder) as s3:
        source = s3.upload(adapter_folder, "alice", "pirate")    # s3://alice/pirate
        credentials = s3.credentials("alice")                    # the keys of a Secret

`alice` and `bob` each open to the keys of that name alone. `public` and `versioned` open to anyone.
"""

import json
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
from obstore.store import S3Store

from tools.local_cluster.lifetime import end_with_parent
from tools.programs import program
from tools.waiting import wait_for

_RIGHTS = {
    "admin": ["Admin"],
    "alice": ["Read:alice", "List:alice", "Read:versioned", "List:versioned"],
    "bob": ["Read:bob", "List:bob"],
}
_VERSIONING = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"


class S3:
    def __init__(self, folder):
        self._folder = Path(folder)

    def __enter__(self):
        identities = [
            {
                "name": name,
                "actions": rights,
                "credentials": [dict(zip(("accessKey", "secretKey"), _keys(name), strict=True))],
            }
            for name, rights in _RIGHTS.items()
        ]
        identities.append({"name": "anonymous", "actions": ["Admin:public", "Admin:versioned"]})
        (self._folder / "s3.json").write_text(json.dumps({"identities": identities}))
        self._ports = ports = free_ports(
            f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        )
        flags = ports | {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.raftHashicorp": "true",
            "master.electionTimeout": "1s",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 64,
            "volume.minFreeSpace": "16MiB",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
        }
        self.endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [program("weed"), "server", *(f"-{name}={value}" for name, value in flags.items())],
                cwd=self._folder,
                stdout=log,
                stderr=log,
                preexec_fn=end_with_parent,
            )
        try:
            for bucket in ("alice", "bob", "public", "versioned"):
                wait_for(lambda bucket=bucket: self.store(bucket).put("ready", b"x" * 4096), "the S3 server")
            httpx.put(
                f"{self.endpoint}/versioned?versioning", content=_VERSIONING, trust_env=False
            ).raise_for_status()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        for port in self._ports.values():
            for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                left.unlink()

    def credentials(self, user):
        key, secret = _keys(user)
        return {"AWS_ENDPOINT_URL": self.endpoint, "AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}

    def store(self, bucket):
        """With every right."""
        key, secret = _keys("admin")
        return S3Store(
            bucket,
            endpoint=self.endpoint,
            access_key_id=key,
            secret_access_key=secret,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def upload(self, folder, bucket, prefix):
        store = self.store(bucket)
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            store.put(f"{prefix}/{file.relative_to(folder)}", file)
        return f"s3://{bucket}/{prefix}"


def _keys(user):
    return f"key-of-{user}", f"secret-of-{user}"


def free_ports(names):
    with ExitStack() as stack:
        return {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in names
        }
