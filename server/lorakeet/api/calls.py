"""One request as its handler sees it: who calls, what they may reach, and where their usage is counted."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorakeet.api.admission import Ticket
from lorakeet.api.errors import ApiError, as_api_error
from lorakeet.api.metrics.serving import RequestMetrics, Result
from lorakeet.api.metrics.tenants import TenantUsage
from lorakeet.api.records import Outlet, Record
from lorakeet.api.registry.errors import unknown_adapter
from lorakeet.api.registry.names import TrackChoice
from lorakeet.api.service import ResolvedModel, Service
from lorakeet.api.tenants.callers import FULL_ACCESS
from lorakeet.api.tenants.quotas import Limit, OverLimitError, Permit
from lorakeet.common import tracing
from lorakeet.common.catalog import Entry
from lorakeet.common.errors import LorakeetError
from lorakeet.common.tenants import presented_digests

_SCOPE_KEY = "lorakeet.call"
_UNRECORDED = ("/health", "/ready", "/metrics", "/admin/")


class Call:
    """A request that generates calls `begin`, `admit` and `reserve`, then `started` and `token`, then `end`.

    One that only needs a model's tokenizer calls `resolve`.
    """

    def __init__(self, service: Service, headers: Mapping[bytes, bytes] | None = None) -> None:
        """It has full access until `authenticate` is called."""
        self._service = service
        self.headers = headers or {}
        self.request_id = tracing.request_id(self.headers.get(b"x-request-id", b"").decode("latin-1"))
        self.record = Record(self.request_id)
        self.caller = FULL_ACCESS
        self._digests: Sequence[str] | None = None
        self._adapter: str | None = None
        self._user: str | None = None
        self._metrics: RequestMetrics | None = None
        self._usage: TenantUsage | None = None
        self._permit: Permit | None = None
        self._limited_by: Limit | None = None

    @property
    def tenant(self) -> str:
        return self.caller.tenant

    @property
    def weight(self) -> float:
        return self.caller.weight

    @property
    def flow(self) -> str:
        """A tenant is one flow, however many adapters it calls. No adapter's name has a comma."""
        return f"tenant,{self.tenant}" if self.tenant else self._adapter or ""

    @property
    def owner(self) -> str:
        """The tenant against whose share of memory the adapter counts. A tenants file names no owners."""
        entry = self._entry()
        return (entry and entry.tenant) or self.tenant

    def salt(self, cache_salt: str | None) -> str | None:
        """Keeps tenants' cached prefixes apart, whatever salts they send."""
        if not (self.tenant or self._service.callers.tenancy):
            return cache_salt
        return self.tenant if cache_salt is None else f"{self.tenant},{cache_salt}"

    def authenticate(self, required: bool = True) -> None:
        service = self._service
        self._digests = presented_digests(
            self.headers.get(b"authorization", b""), self.headers.get(b"x-api-key", b"")
        )
        caller = service.callers.identify(self._digests)
        if required and not caller:
            service.metrics.tenants.unauthorized += 1
            raise _unauthorized()
        self.caller = caller or FULL_ACCESS
        self.record.tenant = self.tenant
        if self.tenant:
            self._permit = service.quotas.permit(self.tenant)

    def begin(self, model: str | None, user: str | None = None) -> None:
        self._name_model(model)
        self._user = user
        self._metrics = self._service.metrics.for_request(self._adapter, known=self._entry() is not None)
        self._usage = self._service.metrics.tenants.of(self.tenant)
        if self._usage:
            self._usage.in_flight += 1

    async def admit(self, ticket: Ticket, sequences: int, held: ExitStack) -> ResolvedModel:
        """Takes the request's places and loads its adapter. `held` closes when the engine has finished."""
        # First, so that a made-up name cannot displace requests on its way to a 404.
        entry, choice = self._check()
        if self._permit:
            try:
                await self._permit.enter()
            except OverLimitError as error:
                self._limited_by = error.limit
                raise
            held.callback(self._permit.leave)
            entry, choice = self._check()  # it may have waited for other pods
        held.callback(self._finished)
        self._service.admission.sequences.acquire(ticket, sequences)
        target = await self._load(entry, choice, held)
        assert self._metrics
        self._metrics.set_track(target.track)
        return target

    async def resolve(self, model: str | None, held: ExitStack) -> ResolvedModel:
        self._name_model(model)
        return await self._load(*self._check(), held)

    async def reserve(self, prompt_tokens: int, max_tokens: Sequence[int]) -> None:
        """Call this just before the engine gets the request. `max_tokens` has an item for each sequence."""
        if self._permit:
            try:
                await self._permit.reserve(prompt_tokens, max_tokens)
            except OverLimitError as error:
                self._limited_by = error.limit
                raise
        self.record.submitted_at = time.monotonic()

    def started(self, prompt_tokens: int, cached_tokens: int, queue_seconds: float) -> None:
        """One sequence has been prefilled."""
        record, usage = self.record, self._usage
        assert self._metrics
        self._metrics.started(prompt_tokens, queue_seconds)
        record.prompt_tokens += prompt_tokens
        record.cached_tokens += cached_tokens
        if not record.prefilled_at:
            record.prefilled_at = now = time.monotonic()
            record.scheduled_at = min(now, record.submitted_at + queue_seconds)
            if usage:
                usage.first_token.observe(now - record.arrived_at)
        if usage:
            usage.tokens["prompt"] += prompt_tokens
            usage.tokens["cached"] += cached_tokens

    def token(self, at: float, previous_at: float | None, count: int) -> None:
        """`count` is 0 for a token that the answer's usage leaves out."""
        assert self._metrics
        self._metrics.token(at, previous_at, count)
        self.record.output_tokens += count
        if self._usage:
            self._usage.tokens["output"] += count
        if self._permit:
            self._permit.generated(count)

    def end(self, result: Result) -> None:
        """Only the first call counts."""
        if self.record.result:
            return
        self.record.result = "limited" if self._limited_by else result
        if self._metrics:
            self._metrics.end(result)
        if self._usage:
            self._usage.in_flight -= 1
            self._usage.results[self.record.result] += 1
            if self._limited_by:
                self._usage.limited[self._limited_by] += 1
        # A caller who leaves during a prefill has used the engine, so only a refusal gives the prompt back.
        if self._permit and result in ("rejected", "error") and not self.record.prefilled_at:
            self._permit.refund_prompt()

    def response_headers(self) -> list[tuple[bytes, bytes]]:
        record, headers = self.record, [(b"x-request-id", self.request_id.encode())]
        if record.loaded_at and (base_revision := self._service.registry.base_revision):
            headers.append((b"x-lorakeet-base-revision", base_revision.encode()))
        if record.revision:
            headers.append((b"x-lorakeet-revision", record.revision.encode()))
            headers.append((b"x-lorakeet-track", record.track.encode()))
        return headers + self._permit.headers() if self._permit else headers

    def close(self, status: int) -> None:
        """The response has ended. A tenant's request that was refused before `begin` is counted here."""
        record = self.record
        record.status, record.ended_at = status, time.monotonic()
        if not record.result and status >= 400:
            record.result = "cancelled" if status == 499 else "error" if status >= 500 else "rejected"
            if self.tenant and (usage := self._service.metrics.tenants.of(self.tenant)):
                usage.results[record.result] += 1
        record.result = record.result or "success"

    def _name_model(self, model: str | None) -> None:
        self._adapter = None if self._service.is_base(model) else model
        self.record.begun_at = time.monotonic()

    def _entry(self) -> Entry | None:
        entry = self._service.registry.entries.get(self._adapter) if self._adapter else None
        return entry if entry and self.caller.may_call(entry) else None

    def _check(self) -> tuple[Entry | None, TrackChoice]:
        # A body can take any time to arrive, and the key may have been withdrawn meanwhile.
        if self._digests is not None:
            caller = self._service.callers.identify(self._digests)
            if not caller or caller.tenant != self.tenant:
                raise _unauthorized()
            self.caller = caller
        entry = self._entry()
        if self._adapter is not None and not entry:
            raise unknown_adapter(self._adapter)
        self.record.adapter = self._adapter or ""
        match self.headers.get(b"x-lorakeet-track", b"").lower():
            case b"":
                return entry, TrackChoice(user=self._user)
            case b"stable":
                return entry, TrackChoice("stable")
            case b"canary":
                return entry, TrackChoice("canary")
        raise ApiError("the header X-Lorakeet-Track must be `stable` or `canary`")

    async def _load(self, entry: Entry | None, choice: TrackChoice, held: ExitStack) -> ResolvedModel:
        record = self.record
        record.admitted_at = time.monotonic()
        try:
            target = await self._service.resolve(self._adapter, held, choice)
        except LorakeetError as error:
            if self.caller.owns(entry):
                raise
            # The cause names the adapter's source, which is not this tenant's to know.
            message = f"adapter {self._adapter!r} cannot be loaded. The server's log says why"
            raise ApiError(message, status=as_api_error(error).status_code) from None
        record.loaded_at = time.monotonic()
        if target.adapter:
            record.revision, record.track = target.adapter.revision, target.track
        return target

    def _finished(self) -> None:
        self.record.finished_at = time.monotonic()


def _unauthorized() -> ApiError:
    message = "give a valid API key, in the header `Authorization: Bearer KEY`"
    return ApiError(message, status=401, code="invalid_api_key")


def call_of(scope: Mapping[str, Any]) -> Call:
    call: Call = scope[_SCOPE_KEY]
    return call


class CallMiddleware:
    """Gives each request its `Call`, adds that call's headers to the response, and records it at its end."""

    def __init__(self, app: ASGIApp, service: Service, outlets: Sequence[Outlet]) -> None:
        self._app, self._service, self._outlets = app, service, outlets

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = scope[_SCOPE_KEY] = Call(self._service, dict(reversed(scope["headers"])))
        status = 499

        def send_with_headers(message: Message) -> Any:
            """Not a coroutine, since it runs for every streamed token."""
            nonlocal status
            if message["type"] == "http.response.start":
                status, own = message["status"], call.response_headers()
                given = dict(message.get("headers", ()))
                message["headers"] = [
                    *message.get("headers", ()),
                    *(one for one in own if one[0] not in given),
                ]
            return send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        finally:
            if not scope["path"].startswith(_UNRECORDED):
                call.close(status)
                self._write(call, scope)

    def _write(self, call: Call, scope: Scope) -> None:
        if not self._outlets:
            return
        record = call.record
        record.method, record.path = scope["method"], scope["path"]
        record.route = getattr(scope.get("route"), "path", "")
        for name in ("traceparent", "tracestate"):
            if value := call.headers.get(name.encode()):
                record.trace_headers[name] = value.decode("latin-1")
        for outlet in self._outlets:
            outlet(record)
