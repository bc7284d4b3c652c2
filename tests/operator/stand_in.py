"""Stands in for `lorakeet serve` where a test is about the operator alone. It makes no network call.

A model or an adapter is a folder with `weights.json`, whose digest is its revision. The keys `refuse`,
`seconds`, `size`, `width` and `warnings` say how it behaves. Any bucket holds one adapter, which
`AWS_SECRET_ACCESS_KEY=right` opens, and so do a tenant's sources.

A file `throttled` beside the model makes every CPU period a throttled one. With a file `deaf` there
the operator's token is refused, and with one named as a pod is, that pod leaves the operator's calls waiting.
A model with the key `old` is served as by the first release, which knew no tenants.
"""

import argparse
import asyncio
import gc
import gzip
import hashlib
import json
import os
import sys
import time
from pathlib import Path

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from lorakeet.common import sources
from lorakeet.common.catalog import Admission, Admitted, Candidate, CpuReport, Pin, Refusal, Report
from lorakeet.common.preflight import Fit, FitRequest, SourceProbe
from lorakeet.common.routing import Occupancy
from lorakeet.common.tenants import Tenancy, key_digest


def revision_of(text: str) -> str:
    return f"blake3:{hashlib.sha256(text.encode()).hexdigest()}"


class StandIn:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self.name, self.host = os.environ["LORAKEET_POD_NAME"], os.environ["LORAKEET_HOST"]
        self.folder = self.path(flags.model)
        text = (self.folder / "weights.json").read_text()
        self.weights = json.loads(text)
        self.model = Pin(revision=revision_of(text))
        time.sleep(self.weights.get("seconds", 0))
        if "refuse" in self.weights:
            sys.exit(self.weights["refuse"])
        if (pin := os.environ.get("LORAKEET_MODEL_PIN")) and Pin.model_validate_json(pin) != self.model:
            sys.exit("the model's source no longer holds the pinned revision")
        self.features = [] if self.weights.get("old") else ["tenants", "preflight"]
        self.held: set[str] = set()
        self.running = 0
        self.number = -1
        self.take(gzip.decompress(flags.catalog.read_bytes()))

    def path(self, source: str) -> Path:
        claim = sources.parse(source)
        assert isinstance(claim, sources.Claim)
        return Path(self.flags.claims_dir, claim.claim, claim.path)

    def take(self, text: bytes) -> None:
        """Unvalidated, since a benchmark has twenty of these on two cores."""
        catalog = msgspec.json.decode(text)
        if catalog["number"] > self.number:
            self.number, entries = catalog["number"], catalog.get("adapters", [])
            replacements = catalog.get("by_base", {}).get(self.model.revision, [])
            self.key_owners = None
            if self.features and "tenancy" in catalog:
                entries += catalog.get("tenant_adapters", [])
                self.key_owners = Tenancy.model_validate(catalog["tenancy"]).key_owners()
            entries = list({one["name"]: one for one in entries + replacements}.values())
            self.callers = {
                one["name"]: {"", one.get("tenant"), *one.get("shared_with", ())} for one in entries
            }
            self.revisions = {one["name"]: one["stable"]["pin"]["revision"] for one in entries}
            self.warm = [one["name"] for one in entries if self.name in one.get("warm_on", [])]
            self.held |= {self.revisions[name] for name in self.warm}

    def application(self) -> web.Application:
        async def alive(_: web.Request) -> web.Response:
            return web.Response()

        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            if request.path.startswith("/admin/"):
                token = f"Bearer {self.flags.admin_token_file.read_text()}"
                if request.headers["Authorization"] != token or (self.folder / "deaf").exists():
                    raise web.HTTPUnauthorized()
                while (self.folder / self.name).exists():
                    await asyncio.sleep(0.1)
            return await handler(request)

        application = web.Application(client_max_size=16 << 20, middlewares=[guard])
        application.add_routes(
            [
                web.get("/health", alive),
                web.get("/ready", alive),
                web.get("/admin/report", self.report),
                web.put("/admin/catalog", self.catalog),
                web.post("/admin/admit", self.admit),
                web.get("/admin/occupancy", self.occupancy),
                web.post("/v1/completions", self.complete),
            ]
        )
        if self.features:
            application.router.add_post("/admin/admit-confined", self.admit)
            application.router.add_post("/admin/fit", self.fit)
            application.router.add_post("/admin/probe", self.probe)
        return application

    async def report(self, request: web.Request) -> web.Response:
        periods = int(time.monotonic() * 10)
        throttled = periods if (self.folder / "throttled").exists() else 0
        report = Report(
            catalog_number=self.number,
            model=self.model,
            held=dict.fromkeys(self.held, "host"),
            features=self.features,
            host_budget_bytes=self.flags.adapter_host_memory,
            running=self.running,
            waiting=0,
            cpu=CpuReport(limit_cores=1, threads_per_rank=1, periods=periods, throttled_periods=throttled),
        )
        return web.json_response(text=report.model_dump_json())

    async def catalog(self, request: web.Request) -> web.Response:
        self.take(await request.read())
        return await self.report(request)

    async def admit(self, request: web.Request) -> web.Response:
        answer = await self.check(Candidate.model_validate_json(await request.read()), self.weights)
        if isinstance(answer, Admitted):
            self.held.add(answer.pin.revision)
        admission = Admission(admitted=answer) if isinstance(answer, Admitted) else Admission(refusal=answer)
        return web.json_response(text=admission.model_dump_json())

    async def fit(self, request: web.Request) -> web.Response:
        asked = FitRequest.model_validate_json(await request.read())
        if (config := self.path(asked.base_source) / "weights.json").exists():
            answer = await self.check(asked.adapter, json.loads(config.read_text()))
            fit = Fit(admitted=answer) if isinstance(answer, Admitted) else Fit(refusal=answer)
        else:
            fit = Fit(base_error=f"{asked.base_source} does not exist")
        return web.json_response(text=fit.model_dump_json())

    async def probe(self, request: web.Request) -> web.Response:
        candidate = Candidate.model_validate_json(await request.read())
        if candidate.pin and (file := self.path(candidate.source) / "weights.json").exists():
            listed = revision_of(file.read_text())[-32:]
            probe = SourceProbe(
                changed=listed != candidate.pin.locator, fingerprint=listed, settle_seconds=0.2
            )
        else:
            probe = SourceProbe(refusal=Refusal(reason="SourceNotFound", message="it holds no adapter"))
        return web.json_response(text=probe.model_dump_json())

    async def check(self, candidate: Candidate, base: dict[str, object]) -> Admitted | Refusal:
        if not candidate.source.startswith("pvc://"):
            text = json.dumps({"from": candidate.source})
            granted = candidate.confinement.sources if candidate.confinement else []
            key = candidate.credentials.get("AWS_SECRET_ACCESS_KEY")
            if key != "right" and not sources.covers(granted, candidate.source):
                return Refusal(reason="SourceDenied", message=f"the store refuses the key {key}")
        elif (file := self.path(candidate.source) / "weights.json").exists():
            text = file.read_text()
        else:
            return Refusal(reason="SourceNotFound", message=f"{candidate.source} holds no adapter")
        weights, pin = json.loads(text), Pin(revision=revision_of(text), locator=revision_of(text)[-32:])
        await asyncio.sleep(weights.get("seconds", 0))
        if candidate.pin not in (None, pin):
            return Refusal(reason="RevisionLost", message="the source was overwritten.")
        if "refuse" in weights or weights.get("width") not in (None, base.get("width")):
            return Refusal(reason="InvalidAdapter", message=weights.get("refuse", "its width is another"))
        return Admitted(
            pin=pin,
            rank=8,
            size_bytes=weights.get("size", 1000),
            load_seconds=0.01,
            warnings=weights.get("warnings", []),
        )

    async def occupancy(self, _: web.Request) -> web.Response:
        occupancy = Occupancy(
            url=f"http://{self.host}:{self.flags.port}",
            ready=True,
            catalog_number=self.number,
            requests=self.running,
            has_tenants=self.key_owners is not None,
            models=self.flags.served_model_name + self.warm,
        )
        return web.json_response(text=occupancy.model_dump_json())

    async def complete(self, request: web.Request) -> web.Response:
        """Takes 10 ms for each token."""
        body = await request.json()
        revision = self.revisions.get(body["model"])
        if self.key_owners is not None:
            key = request.headers.get("Authorization", "").removeprefix("Bearer ")
            if (caller := self.key_owners.get(key_digest(key.encode()))) is None:
                return web.json_response({"error": {"message": "no such key"}}, status=401)
            if revision and self.callers[body["model"]].isdisjoint((caller, "*")):
                revision = None
        if revision is None and body["model"] not in self.flags.served_model_name:
            return web.json_response({"error": {"message": "no such model"}}, status=404)
        self.running += 1
        try:
            await asyncio.sleep(body["max_tokens"] / 100)
        finally:
            self.running -= 1
        return web.json_response(
            {"pod": self.name, "base": self.model.revision},
            headers={"x-lorakeet-revision": revision or self.model.revision},
        )


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--served-model-name", nargs="+")
    parser.add_argument("--model")
    parser.add_argument("--port", type=int)
    parser.add_argument("--adapter-host-memory", type=int, default=1 << 30)
    for flag in ("--claims-dir", "--catalog", "--admin-token-file"):
        parser.add_argument(flag, type=Path)
    stand_in = StandIn(parser.parse_known_args()[0])
    gc.freeze()
    web.run_app(
        stand_in.application(), host=stand_in.host, port=stand_in.flags.port, handler_cancellation=True
    )


if __name__ == "__main__":
    main()
