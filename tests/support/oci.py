"""Real OCI registries (CNCF Distribution) on free loopback ports, and the real `oras` to push with.

Three servers share one store, so whatever is pushed is in each:

    open     plain HTTP, no login
    basic    TLS, and HTTP Basic authentication
    bearer   plain HTTP, with tokens from a token server. `public/...` needs no login
"""

import base64
import gzip
import hashlib
import io
import json
import ssl
import subprocess
import tarfile
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from yarl import URL

from tests.support.s3 import free_ports
from tools.local_cluster.lifetime import end_with_parent
from tools.programs import docker_registry, output, program
from tools.waiting import wait_for

USER, PASSWORD = "alice", "password-of-alice"
_PASSWORD_HASH = "$2b$04$ISNxB.DkpjcgtheZmpe0Ou6XwwWbhpx.DFnFP6sXxXbSfxccE9tL6"
_IMAGE = "application/vnd.oci.image"


class Registries:
    def __init__(self, folder, certificate):
        """`certificate` is the path of a `.crt` and a `.key`, without the suffix."""
        self._folder, self._certificate = folder, certificate
        self.token_status = 200

    def __enter__(self):
        folder = self._folder
        signer = "req -x509 -newkey rsa:2048 -nodes -subj /CN=tokens -keyout signer.key -out signer.crt"
        output(["openssl", *signer.split()], cwd=folder)
        (folder / "htpasswd").write_text(f"{USER}:{_PASSWORD_HASH}\n")
        with ExitStack() as stack:
            token = {"realm": self._serve_tokens(stack), "service": "registry", "issuer": "tokens"}
            auth = {
                "open": {},
                "basic": {"htpasswd": {"realm": "Registry Realm", "path": "htpasswd"}},
                "bearer": {"token": token | {"rootcertbundle": "signer.crt"}},
            }
            tls = {"certificate": f"{self._certificate}.crt", "key": f"{self._certificate}.key"}
            self.hosts = {name: f"127.0.0.1:{port}" for name, port in free_ports(auth).items()}
            for name, host in self.hosts.items():
                config = {
                    "version": "0.1",
                    "storage": {"filesystem": {"rootdirectory": str(folder)}, "delete": {"enabled": True}},
                    "http": {"addr": host} | ({"tls": tls} if name == "basic" else {}),
                } | ({"auth": auth[name]} if auth[name] else {})
                (folder / f"{name}.yml").write_text(json.dumps(config))
                log = stack.enter_context((folder / f"{name}.log").open("w"))
                process = subprocess.Popen(
                    [docker_registry(), "serve", f"{name}.yml"],
                    cwd=folder,
                    stdout=log,
                    stderr=log,
                    preexec_fn=end_with_parent,
                )
                stack.enter_context(process)
                stack.callback(process.kill)
            self._http = stack.enter_context(httpx.Client(trust_env=False))
            for host in self.hosts.values():
                wait_for(lambda host=host: self._http.get(f"http://{host}/").status_code, "a registry")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def login(self, server, password=PASSWORD):
        """A Secret's keys, as `kubectl create secret docker-registry` writes them."""
        auth = base64.b64encode(f"{USER}:{password}".encode()).decode()
        entry = {"username": USER, "password": password, "auth": auth}
        return {".dockerconfigjson": json.dumps({"auths": {self.hosts[server]: entry}})}

    def source(self, reference, server="open"):
        return f"oci://{self.hosts[server]}/{reference}"

    def push(self, reference, folder, *paths):
        """`oras push` of these paths in the folder, or else of each of its files."""
        paths = paths or [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
        self.oras("push", f"{self.hosts['open']}/{reference}", *paths, cwd=folder)
        return self.source(reference)

    def oras(self, *arguments, cwd=None):
        flags = ["--plain-http", "--registry-config", self._folder / "no-logins.json"]
        return output([program("oras"), *arguments, *flags], cwd=cwd)

    def push_image(self, reference, *layers):
        """A container image whose layers are these bytes, the lowest first. Returns its descriptor."""
        repository = reference.partition(":")[0]
        config = b'{"architecture": "amd64", "os": "linux"}'
        manifest = {
            "config": self._put_blob(repository, config, f"{_IMAGE}.config.v1+json"),
            "layers": [self._put_blob(repository, data, f"{_IMAGE}.layer.v1.tar+gzip") for data in layers],
        }
        return self.put_manifest(reference, "manifest", manifest)

    def put_manifest(self, reference, kind, fields):
        repository, tag = reference.split(":")
        media_type = f"{_IMAGE}.{kind}.v1+json"
        body = json.dumps({"schemaVersion": 2, "mediaType": media_type} | fields).encode()
        url = f"http://{self.hosts['open']}/v2/{repository}/manifests/{tag}"
        self._http.put(url, content=body, headers={"Content-Type": media_type}).raise_for_status()
        return _descriptor(body, media_type)

    def stored(self, data):
        """The file in which the registries keep a blob."""
        digest = hashlib.sha256(data).hexdigest()
        return self._folder / f"docker/registry/v2/blobs/sha256/{digest[:2]}/{digest}/data"

    def _put_blob(self, repository, data, media_type):
        descriptor = _descriptor(data, media_type)
        started = self._http.post(f"http://{self.hosts['open']}/v2/{repository}/blobs/uploads/")
        url = f"{started.headers['Location']}&digest={descriptor['digest']}"
        self._http.put(url, content=data).raise_for_status()
        return descriptor

    def _serve_tokens(self, stack):
        registries = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                given = self.headers["Authorization"]
                right = given == "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
                name = URL(self.path).query["scope"].split(":")[1]
                status = 401 if given and not right else registries.token_status
                token = registries._token(name, ["pull"] if right or name.startswith("public/") else [])
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps({"token": token} if status == 200 else {"you": given}).encode())

            def log_message(self, *_):
                pass

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}/token"

    def _token(self, name, actions):
        def encode(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        signer = ssl.PEM_cert_to_DER_cert((self._folder / "signer.crt").read_text())
        header = {"typ": "JWT", "alg": "RS256", "x5c": [base64.b64encode(signer).decode()]}
        access = [{"type": "repository", "name": name, "actions": actions}]
        claims = {"iss": "tokens", "aud": "registry", "exp": int(time.time()) + 300, "access": access}
        signed = b".".join(encode(json.dumps(part).encode()) for part in (header, claims))
        sign = ["openssl", "dgst", "-sha256", "-sign", self._folder / "signer.key"]
        return (signed + b"." + encode(subprocess.check_output(sign, input=signed))).decode()


def layer(entries, compress=gzip.compress):
    """A tar archive. An entry is a file's bytes, or a link as (its tarfile type, its target)."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in entries.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (entry.type, entry.linkname), content = content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return compress(buffer.getvalue())


def under(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def _descriptor(data, media_type):
    return {
        "mediaType": media_type,
        "digest": f"sha256:{hashlib.sha256(data).hexdigest()}",
        "size": len(data),
    }
