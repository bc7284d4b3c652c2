"""The process of a tensor-parallel rank above 0, and the process group that all ranks join and leave."""

import contextlib
import multiprocessing
import os
import threading
from concurrent.futures import Future
from multiprocessing.connection import Connection
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import distributed
from tqdm import tqdm

from lorakeet.common import logs
from lorakeet.engine.budget import Budget
from lorakeet.engine.config import EngineConfig
from lorakeet.engine.model_runner import ModelRunner, device_for
from lorakeet.models.layout import Layout


class Call(NamedTuple):
    """A method of `ModelRunner`. With a `task_id`, it returns a future, whose outcome is sent back."""

    method: str
    arguments: tuple[object, ...]
    task_id: int | None = None


def outcome_of(future: Future[Any]) -> Any:
    return future.exception() or future.result()


def init_process_group(config: EngineConfig, layout: Layout, budget: Budget, rendezvous_folder: str) -> None:
    # The ranks share a machine, so they need not listen on its network.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if config.share_gpu:
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts. It then uses loopback
        # sockets.
        os.environ.update(NCCL_HOSTID=f"lorakeet-rank-{layout.tp_rank}", NCCL_IB_DISABLE="1")
    device = device_for(config, layout, budget)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        f"file://{rendezvous_folder}/ranks",
        rank=layout.tp_rank,
        world_size=layout.tp_size,
    )


def barrier(runner: ModelRunner) -> None:
    """NCCL would guess the device from the rank, which is wrong when ranks share a GPU."""
    distributed.barrier(device_ids=[runner.device.index] if runner.device.type == "cuda" else None)


def _exit_with_rank_0() -> None:
    """A collective with a dead peer may never return, so this needs a thread of its own."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


@torch.no_grad()
def main(
    config: EngineConfig, layout: Layout, budget: Budget, rendezvous_folder: str, pipe: Connection
) -> None:
    """Makes the calls that rank 0 sends, until it sends None."""
    logs.configure()
    tqdm.set_lock(threading.RLock())  # Its own lock is a named semaphore, which `os._exit` would leak.
    threading.Thread(target=_exit_with_rank_0, daemon=True).start()
    init_process_group(config, layout, budget, rendezvous_folder)
    runner, lock = ModelRunner(config, layout, budget), threading.Lock()

    def reply(task_id: int, future: Future[Any]) -> None:
        if not future.cancelled():
            with lock:
                pipe.send((task_id, layout.tp_rank, outcome_of(future)))

    barrier(runner)
    with contextlib.suppress(EOFError):
        while call := pipe.recv():
            result = attrgetter(call.method)(runner)(*call.arguments)
            if call.task_id is not None:
                result.add_done_callback(lambda future, task_id=call.task_id: reply(task_id, future))
        runner.close()
        distributed.destroy_process_group()
    # Unloading torch takes seconds, and nothing is left to save.
    os._exit(0)
