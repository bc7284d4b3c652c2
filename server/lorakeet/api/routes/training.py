"""The routes of vLLM's that RL trainers call around each new adapter. They need --allow-runtime-adapters."""

from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter, Request

from lorakeet.api.errors import ApiError
from lorakeet.api.guard import GuardedRoute
from lorakeet.api.routes.models import require_runtime_adapters

router = APIRouter(route_class=GuardedRoute)

_UNLIMITED = 1 << 20
"""Trainers compare their needs with vLLM's fixed limits. Adapters here share a budget in bytes."""


@router.get("/server_info")
async def server_info(request: Request) -> dict[str, object]:
    """The part of vLLM's configuration that trainers read."""
    service = require_runtime_adapters(request)
    service.metrics.scheduler_gauges.has_trainer = True
    info = service.client.info
    return {
        "vllm_config": {
            "model_config": {
                "model": service.source,
                "served_model_name": service.base_names[0],
                "dtype": f"torch.{info.dtype}",
                "max_model_len": info.max_model_len,
                "max_logprobs": info.max_logprobs,
                "logprobs_mode": info.logprobs_mode,
                "return_sampling_mask": False,
            },
            "lora_config": dict.fromkeys(("max_lora_rank", "max_loras", "max_cpu_loras"), _UNLIMITED),
            "parallel_config": {
                "tensor_parallel_size": info.tp_size,
                "pipeline_parallel_size": 1,
                "data_parallel_size": 1,
            },
        }
    }


@router.get("/version")
async def server_version(request: Request) -> dict[str, str]:
    require_runtime_adapters(request)
    return {"version": version("lorakeet")}


@router.post("/pause")
async def pause(request: Request, mode: Literal["abort", "keep", "wait"] = "keep") -> dict[str, str]:
    """Requests under way keep their revision, so none is ever frozen or aborted. `wait` awaits their end."""
    state = require_runtime_adapters(request).pause
    state.begin()
    if mode == "wait" and not await state.drain():
        raise ApiError("the pause ended before the requests under way did", status=409)
    return {"status": "paused"}


@router.post("/resume")
async def resume(request: Request) -> dict[str, str]:
    require_runtime_adapters(request).pause.end()
    return {"status": "resumed"}


@router.get("/is_paused")
async def is_paused(request: Request) -> dict[str, bool]:
    return {"is_paused": require_runtime_adapters(request).pause.active}
