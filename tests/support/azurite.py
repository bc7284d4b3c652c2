"""Azurite, Microsoft's emulator of Blob Storage, behind TLS on a free loopback port, with one container."""

import base64
import hmac
import json
import os
import ssl
import subprocess
import time
from pathlib import Path
from urllib.parse import urlencode

import httpx
from obstore.store import AzureStore

from tests.support.s3 import free_ports
from tools.local_cluster.lifetime import end_with_parent
from tools.programs import azurite
from tools.waiting import wait_for

ACCOUNT, CONTAINER = "acme", "adapters"
KEY = base64.b64encode(b"the account key of acme").decode()


class Azurite:
    def __init__(self, folder, certificate, ca):
        """`certificate` is the path of a `.crt` and a `.key`, without the suffix."""
        self._folder, self._certificate, self.ca = folder, certificate, ca.read_text()

    def __enter__(self):
        port = free_ports(["blob"])["blob"]
        flags = "--disableTelemetry --inMemoryPersistence --skipApiVersionCheck --silent --oauth basic"
        tls = f"--cert {self._certificate}.crt --key {self._certificate}.key"
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [azurite(), *f"--blobHost 127.0.0.1 --blobPort {port} {flags} {tls}".split()],
                cwd=self._folder,
                env=os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"},
                stdout=log,
                stderr=log,
                preexec_fn=end_with_parent,
            )
        self.endpoint = f"https://127.0.0.1:{port}/{ACCOUNT}"
        self.address = {"AZURE_STORAGE_ENDPOINT": self.endpoint, "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT}
        self.credentials = self.address | {"AZURE_STORAGE_ACCOUNT_KEY": KEY, "ca.crt": self.ca}
        try:
            with httpx.Client(verify=ssl.create_default_context(cadata=self.ca), trust_env=False) as client:
                url = f"{self.endpoint}/{CONTAINER}?restype=container&{sas_token('rlc')}"
                wait_for(lambda: client.put(url).raise_for_status(), "Azurite")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def upload(self, folder, prefix):
        store = AzureStore(
            CONTAINER,
            endpoint=self.endpoint,
            account_name=ACCOUNT,
            account_key=KEY,
            client_options={"root_certificate": self.ca},
        )
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            store.put(f"{prefix}/{file.relative_to(folder)}", file)
        return f"az://{CONTAINER}/{prefix}"


def sas_token(permissions="rl", expiry="2999-01-01T00:00:00Z"):
    """An account SAS for the blob service."""
    fields = {"sp": permissions, "ss": "b", "srt": "sco", "st": "", "se": expiry, "sip": "", "spr": ""}
    fields["sv"] = "2019-12-12"
    signature = hmac.digest(
        base64.b64decode(KEY), "\n".join([ACCOUNT, *fields.values(), ""]).encode(), "sha256"
    )
    return urlencode(
        {key: value for key, value in fields.items() if value} | {"sig": base64.b64encode(signature)}
    )


def entra_token():
    """Azurite checks a token's audience, issuer and times, and not its signature."""
    now = int(time.time())
    claims = {"aud": "https://storage.azure.com", "iss": "https://sts.windows.net/acme/"}
    parts = {"alg": "RS256", "typ": "JWT"}, claims | {"iat": now - 60, "nbf": now - 60, "exp": now + 3600}, {}
    return ".".join(
        base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts
    )
