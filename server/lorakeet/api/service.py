"""The state that all routes share."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from fastapi import Request

from lorakeet.api.admission import Admission
from lorakeet.api.errors import ApiError
from lorakeet.api.inference.preprocess import ModelLimits
from lorakeet.api.metrics.serving import Metrics
from lorakeet.api.pause import Pause
from lorakeet.api.registry.names import TrackChoice
from lorakeet.api.registry.registry import Registry
from lorakeet.api.tenants.callers import Callers
from lorakeet.api.tenants.quotas import Quotas
from lorakeet.api.text.config_cache import TextConfigCache
from lorakeet.api.text.text_config import TextConfig
from lorakeet.engine.client import EngineClient
from lorakeet.engine.messages import AdapterRef


@dataclass(frozen=True)
class ResolvedModel:
    """What a request's `model` referred to when it arrived. A later reload does not change it."""

    text_config: TextConfig
    bounds: ModelLimits
    adapter: AdapterRef | None = None
    track: str = "stable"


@dataclass
class Service:
    client: EngineClient
    registry: Registry
    text_configs: TextConfigCache
    metrics: Metrics
    callers: Callers
    quotas: Quotas
    source: str
    """Of the base model."""
    base_names: Sequence[str]
    admission: Admission
    max_body_bytes: int
    runtime_adapters: bool
    needs_catalog: bool
    metrics_need_key: bool = False
    pause: Pause = field(default_factory=Pause)
    draining: asyncio.Event = field(default_factory=asyncio.Event)
    started_at: int = field(default_factory=lambda: int(time.time()))

    def unhealthy(self) -> str | None:
        """Why requests cannot be served, if a restart would help."""
        return self.client.problem() or self.text_configs.problem()

    def unready(self) -> str | None:
        """Why requests should go to another replica, if they should."""
        if self.draining.is_set():
            return "the server is shutting down"
        if self.needs_catalog and not self.registry.has_catalog:
            return "the server has no catalog of adapters yet"
        reason = self.unhealthy()
        return reason and f"the server is unhealthy: {reason}"

    def check_ready(self) -> None:
        if reason := self.unready():
            raise ApiError(reason, status=503)

    def is_base(self, name: str | None) -> bool:
        return name is None or name in self.base_names

    async def resolve(self, name: str | None, held: ExitStack, choice: TrackChoice) -> ResolvedModel:
        """Loads an adapter if need be, and holds its revision until `held` closes.

        It checks no access: routes go through their `Call`.
        """
        info = self.client.info
        if name is None or self.is_base(name):
            return ResolvedModel(self.text_configs.base, ModelLimits(info.max_model_len, info.vocab_size))
        if self.runtime_adapters and self.registry.is_runtime(name):
            await self.pause.enter(held)
        lease = held.enter_context(await self.registry.acquire(name, choice))
        bounds = ModelLimits(info.max_model_len, self.registry.info(lease.adapter.revision).vocab_size)
        return ResolvedModel(await self.text_configs.of(lease.adapter), bounds, lease.adapter, lease.track)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
