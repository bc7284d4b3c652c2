"""Starts the parts of a server, in the order that lets the slow ones overlap.

The engine's process imports torch while the model is fetched, and loads weights while this process imports
transformers and reads the tokenizer. So the imports in the functions below are late on purpose.
"""

import argparse
import asyncio
import logging
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, closing
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvloop
from pydantic import ValidationError

from lorakeet.api import records
from lorakeet.api.keys import ApiKeys
from lorakeet.api.tenants.callers import Callers
from lorakeet.api.tenants.file import TenantsFile
from lorakeet.api.threads import ThreadManager
from lorakeet.commands import model_overlay, text_flags
from lorakeet.common import logs, sources, tracing
from lorakeet.common.admin_token import AdminToken
from lorakeet.common.catalog import Pin
from lorakeet.common.cgroup import Cgroup
from lorakeet.common.errors import LorakeetError
from lorakeet.engine.client import EngineClient
from lorakeet.engine.config import EngineConfig, EngineInfo
from lorakeet.storage.paths import StoragePaths

if TYPE_CHECKING:
    from fastapi import FastAPI

    from lorakeet.api.text.config_cache import TextConfigCache
    from lorakeet.storage.model import Model

logger = logging.getLogger(__name__)

Work = Callable[["FastAPI", asyncio.Event], Coroutine[Any, Any, None]]
"""What to do with the application once it is ready."""

_EXIT_SECONDS = 15.0
"""For the process to end once it has drained. Threads that are stuck do not hold it longer."""


def serve(args: argparse.Namespace, start_engine: Callable[[], EngineClient] = EngineClient) -> None:
    with _bind(args.host, args.port) as listener:

        async def listen(application: "FastAPI", stop: asyncio.Event) -> None:
            from lorakeet.api import http

            async with AsyncExitStack() as stack:
                await http.serve(application, listener, stop, args.drain_seconds, _outlets(args, stack))

        def is_listening() -> bool:
            return bool(listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))

        run(args, listen, is_listening, start_engine)


def run(
    args: argparse.Namespace,
    work: Work,
    can_drain: Callable[[], bool],
    start_engine: Callable[[], EngineClient] = EngineClient,
) -> None:
    """While `can_drain`, a signal sets the event that `work` gets. Otherwise it cancels the work."""
    # Each connection takes a file descriptor, and the usual soft limit is only 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    threads = ThreadManager(args.tensor_parallel_size, args.threads)
    # Prompts are tokenized on threads of our own. In a shared pool, a long one would hold up the rest.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # transformers imports torch if it can, which costs seconds and hundreds of megabytes.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    with closing(start_engine()) as client:
        uvloop.run(_until_signalled(args, threads, client, work, can_drain))


def _bind(host: str, port: int) -> socket.socket:
    """Bound at once, so that a taken port shows before the model loads. It listens only when all is ready."""
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise LorakeetError(
            f"cannot listen on {host}, port {port}: {error.strerror}. See --host and --port"
        ) from None
    return listener


async def _until_signalled(
    args: argparse.Namespace,
    threads: ThreadManager,
    client: EngineClient,
    work: Work,
    can_drain: Callable[[], bool],
) -> None:
    stop = asyncio.Event()
    running = asyncio.create_task(_run(args, threads, client, work, stop))

    def on_signal() -> None:
        """The first signal drains a running server. A second one, or one during start-up, stops at once."""
        if not stop.is_set() and can_drain():
            stop.set()
            _exit_within(args.drain_seconds + _EXIT_SECONDS, status=0)
        else:
            _exit_within(_EXIT_SECONDS, status=0)
            running.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    await asyncio.wait([running])
    if not running.cancelled():
        if error := running.exception():
            _exit_within(_EXIT_SECONDS, status=1, cause=f": {error}")
        running.result()


def _exit_within(seconds: float, status: int, cause: str = "") -> None:
    """Python waits for every executor's threads before it exits. The engine ends when this process does."""

    def force_exit() -> None:
        logger.error("Exiting without waiting for work that has not ended%s", cause)
        os._exit(status)

    timer = threading.Timer(seconds, force_exit)
    timer.daemon = True
    timer.start()


async def _run(
    args: argparse.Namespace,
    threads: ThreadManager,
    client: EngineClient,
    work: Work,
    stop: asyncio.Event,
) -> None:
    token = AdminToken(args.admin_token_file) if args.admin_token_file else None
    # A deployment that came from vLLM with its key in this variable must not end up open.
    keys = args.api_key or os.environ.get("VLLM_API_KEY", "").split()
    callers = Callers(ApiKeys(keys, args.api_keys_dir))
    tenants_file = TenantsFile(args.tenants, callers) if args.tenants else None
    template = text_flags.chat_template(args.chat_template)
    logger.info("Lorakeet %s is loading %s", version("lorakeet"), args.model)
    storage_paths = StoragePaths(args.cache_dir, args.claims_dir, args.model_cache_dir)
    model = await _open_model(args, storage_paths)
    overrides = await model_overlay.read_overrides(args, storage_paths)
    config = _engine_config(args, overrides.apply(model.folder), threads)
    if not config.random_weights:
        if not model.has_weights:
            await client.check(config)
        await model.fetch_weights()
        overrides.apply(model.folder)
    client.configure(config)
    text_configs, pin = await _prepare(args, model, Path(config.model), template, threads, client)
    text_configs.start_workers()  # It forks, and no other thread is at work now.

    from lorakeet.api import app
    from lorakeet.api.admission import Admission
    from lorakeet.api.metrics.serving import Metrics
    from lorakeet.api.preflight import preflight_router
    from lorakeet.api.registry.catalog_file import follow_catalog
    from lorakeet.api.registry.lora_modules import load_lora_modules
    from lorakeet.api.registry.registry import Registry
    from lorakeet.api.service import Service
    from lorakeet.api.tenants.peers import Peers
    from lorakeet.api.tenants.quotas import Quotas
    from lorakeet.api.tenants.setup import connect_tenants
    from lorakeet.storage.store import AdapterStore

    names = args.served_model_name or [args.model]
    async with AsyncExitStack() as stack:
        store = stack.enter_context(
            closing(AdapterStore(storage_paths, args.adapter_disk, threads.budget.front_end))
        )
        registry = Registry(
            client,
            store,
            names,
            args.pod_name,
            token,
            inspect=text_configs.of,
            base_revision=pin.revision if pin else "",
        )
        stack.push_async_callback(registry.close)
        admission = Admission(args.max_num_seqs + args.max_queued)
        peers = Peers(token, args.peers or ())
        application = app.create_app(
            Service(
                client=client,
                registry=registry,
                text_configs=text_configs,
                metrics=Metrics(
                    client, registry, admission, threads, args.max_num_seqs, args.max_adapter_labels
                ),
                callers=callers,
                quotas=Quotas(peers),
                source=args.model,
                base_names=names,
                admission=admission,
                max_body_bytes=args.max_body_size,
                runtime_adapters=args.allow_runtime_adapters,
                needs_catalog=bool(args.catalog),
                metrics_need_key=args.metrics_need_key,
            )
        )
        connect_tenants(application.state.service, tenants_file)
        _run_in_background(peers.run(), stack)
        if tenants_file:
            _run_in_background(tenants_file.follow(), stack)
        if args.allowed_origins:
            app.allow_origins(application, [origin for given in args.allowed_origins for origin in given])
        if token and pin:
            app.add_admin(application, threads, token, pin)
            application.include_router(preflight_router(registry, client, storage_paths, token))
        _run_in_background(threads.follow(client), stack)
        _run_in_background(client.watch(args.engine_timeout), stack)
        if args.catalog:
            _run_in_background(follow_catalog(registry, args.catalog), stack)
        await load_lora_modules(registry, args.lora_modules)
        await work(application, stop)


def _outlets(args: argparse.Namespace, stack: AsyncExitStack) -> list[records.Outlet]:
    outlets = [records.access_log()] if args.access_log else []
    if args.otlp_traces_endpoint:
        provider = tracing.tracer_provider(args.otlp_traces_endpoint, "lorakeet")
        stack.callback(provider.shutdown)
        outlets.append(records.spans(provider.get_tracer("lorakeet")))
    return outlets


async def _open_model(args: argparse.Namespace, storage_paths: StoragePaths) -> "Model":
    from lorakeet.storage.credentials import read_credentials
    from lorakeet.storage.model import open_model

    logs.adopt("huggingface_hub")
    try:
        pin = Pin.model_validate_json(args.model_pin) if args.model_pin else None
    except ValidationError as error:
        raise LorakeetError(f"--model-pin: {error.errors()[0]['msg']}") from None
    source = sources.at_revision(args.model, args.revision) if args.revision else args.model
    return await open_model(source, storage_paths, read_credentials(args.model_credentials_dir), pin)


async def _prepare(
    args: argparse.Namespace,
    model: "Model",
    folder: Path,
    template: str | None,
    threads: ThreadManager,
    client: EngineClient,
) -> tuple["TextConfigCache", Pin | None]:
    """Reads the tokenizer and pins the model's revision while the engine loads."""

    def read_text_configs() -> "TextConfigCache":
        import lorakeet.api.app  # noqa: F401

        return text_flags.text_configs(args, folder, template, threads.budget.front_end)

    async def pin() -> Pin | None:
        return await model.pin() if args.admin_token_file or args.model_pin else None

    front_end_work = asyncio.gather(asyncio.to_thread(read_text_configs), pin())
    try:
        # If both fail, report the engine's error: it is more specific than transformers'.
        _log_engine_info(await client.connect(), args.tensor_parallel_size)
    except BaseException:
        front_end_work.add_done_callback(lambda done: done.exception())
        raise
    return await front_end_work


def _engine_config(args: argparse.Namespace, folder: Path, threads: ThreadManager) -> EngineConfig:
    return EngineConfig(
        model=str(folder),
        model_name=sources.model_name(args.model),
        device=args.device,
        dtype=args.dtype,
        quantization=args.quantization,
        kv_cache_dtype=args.kv_cache_dtype,
        max_model_len=args.max_model_len,
        tensor_parallel_size=args.tensor_parallel_size,
        gpu_memory_utilization=args.gpu_memory_utilization,
        max_num_seqs=args.max_num_seqs,
        max_num_batched_tokens=args.max_num_batched_tokens,
        enforce_eager=args.enforce_eager,
        prefix_cache=args.enable_prefix_caching,
        kv_cache_bytes=args.kv_cache_memory_bytes,
        adapter_device_bytes=args.adapter_device_memory,
        adapter_host_bytes=args.adapter_host_memory,
        memory_limit_bytes=Cgroup().memory_limit_bytes(),
        threads=threads.budget.threads,
        seed=args.seed,
        max_logprobs=sys.maxsize if args.max_logprobs < 0 else args.max_logprobs,
        logprobs_mode=args.logprobs_mode,
        random_weights=args.load_format == "dummy",
    )


def _log_engine_info(info: EngineInfo, ranks: int) -> None:
    def gib(count: int) -> str:
        return f"{count / 2**30:.2f} GiB"

    logger.info(
        "Back end: %s; device: %s; %s; ranks: %d; threads per rank: %d",
        info.backend,
        info.device,
        info.dtype,
        ranks,
        info.threads,
    )
    logger.info(
        "Memory: %s, of which weights %s, KV cache %s (%d tokens), adapters %s; host memory for adapters: %s",
        *map(gib, (info.memory_bytes, info.weight_bytes, info.kv_cache_bytes)),
        info.block_size * info.num_blocks,
        *map(gib, (info.adapter_device_bytes, info.adapter_host_bytes)),
    )
    logger.info("Context: %d tokens", info.max_model_len)


def _run_in_background(work: Coroutine[Any, Any, None], stack: AsyncExitStack) -> None:
    def report(task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            logger.error("%s has ended", work, exc_info=task.exception())

    task = asyncio.create_task(work)
    task.add_done_callback(report)
    stack.callback(task.cancel)
