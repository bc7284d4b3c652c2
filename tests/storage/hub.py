"""As much of the Hugging Face hub's HTTP API as a download needs, on loopback, with one repository."""

import hashlib
import posixpath
from pathlib import PurePosixPath

from aiohttp import web

SOURCE = "hf://acme/pirate"


class Hub:
    def __init__(self, tls=None):
        self._tls, self.page_size = tls, 1000
        self.commits, self.refs = {}, {}
        self.token, self.gated = None, False
        self.downloads, self.authorizations = [], set()
        self.api_calls, self.limited = [], []
        """Each of `limited` refuses one call to the API, with the seconds until the limit ends."""
        self.faults = []
        """Each answers one download of weights: `async def fault(request, data)`."""

    async def __aenter__(self):
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/api/models/acme/pirate", self._info)
        app.router.add_get("/api/models/acme/pirate/revision/{ref}", self._info)
        app.router.add_get("/api/models/acme/pirate/tree/{ref}{folder:.*}", self._tree)
        app.router.add_get("/acme/pirate/resolve/{ref}/{path:.*}", self._file)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._tls).start()
        scheme = "https" if self._tls else "http"
        self.credentials = {"HF_ENDPOINT": f"{scheme}://127.0.0.1:{self._runner.addresses[0][1]}"}
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def push(self, files, ref="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit], self.refs[ref] = files, commit

    @web.middleware
    async def _guard(self, request, handler):
        self.authorizations.add(given := request.headers.get("Authorization"))
        if request.path.startswith("/api/"):
            self.api_calls.append(request.path)
            if self.limited:
                return web.Response(status=429, headers={"RateLimit": f'"api";r=0;t={self.limited.pop(0)}'})
        if self.token and given != f"Bearer {self.token}" and (not self.gated or "/resolve/" in request.path):
            return web.Response(
                status=401, headers={"X-Error-Code": "GatedRepo" if self.gated else "RepoNotFound"}
            )
        return await handler(request)

    def _commit(self, request):
        ref = request.match_info.get("ref", "main")
        if (commit := self.refs.get(ref, ref)) not in self.commits:
            raise web.HTTPNotFound(headers={"X-Error-Code": "RevisionNotFound"})
        return commit

    async def _info(self, request):
        commit = self._commit(request)
        siblings = [{"rfilename": path} for path in self.commits[commit]]
        return web.json_response({"id": "acme/pirate", "sha": commit, "siblings": siblings})

    async def _tree(self, request):
        files, folder = self.commits[self._commit(request)], request.match_info["folder"].strip("/")
        entries = [{"type": "file", "path": p, "size": len(d), "oid": _oid(d)} for p, d in files.items()]
        folders = {str(parent) for path in files for parent in PurePosixPath(path).parents[:-1]}
        entries += [{"type": "directory", "path": path, "oid": "0"} for path in folders]
        if request.query.get("recursive", "").lower() != "true":
            entries = [entry for entry in entries if posixpath.dirname(entry["path"]) == folder]
        if not entries:
            return web.Response(status=404, headers={"X-Error-Code": "EntryNotFound"})
        end = int(request.query.get("cursor", 0)) + self.page_size
        more = {"Link": f'<{request.url.update_query(cursor=end)}>; rel="next"'} if entries[end:] else {}
        return web.json_response(entries[end - self.page_size : end], headers=more)

    async def _file(self, request):
        commit, path = self._commit(request), request.match_info["path"]
        data = self.commits[commit][path]
        if request.method == "GET":
            self.downloads.append(path)
            if self.faults and path.endswith(".safetensors"):
                return await self.faults.pop(0)(request, data)
        return web.Response(body=data, headers={"X-Repo-Commit": commit, "ETag": f'"{_oid(data)}"'})


def _oid(data):
    return hashlib.sha1(data).hexdigest()
