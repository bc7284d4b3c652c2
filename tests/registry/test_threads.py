"""The CPU budget in a real server."""

import asyncio
import os
import subprocess
import sys
from functools import partial

import pytest

from lorakeet.common.cpu import budget
from tests.support.server import Server, wait_until
from tools.local_cluster.node.cgroup import Cgroup


def test_nothing_that_sizes_a_pool_is_imported_before_the_budget_is_set():
    code = "import sys, lorakeet.cli, lorakeet.commands.startup; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "lorakeet.api.threads" in imported
    assert not {"torch", "numpy", "tokenizers", "obstore", "hf_xet"}.intersection(imported)


@pytest.mark.parametrize(
    ("theirs", "spins"), [({}, 1000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)]
)
def test_idle_openmp_threads_soon_sleep_unless_the_user_says_otherwise(theirs, spins):
    code = "from lorakeet.api.threads import ThreadManager; ThreadManager(1); import torch"
    environment = os.environ | theirs | {"OMP_DISPLAY_ENV": "verbose"}
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in run.stderr


@pytest.fixture
def cgroup():
    cgroup = asyncio.run(Cgroup.create(f"lorakeet-test-{os.getpid()}", "1500m"))
    if cgroup is None or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores, and the right to make a cgroup")
    yield cgroup
    asyncio.run(cgroup.remove())


@pytest.mark.cgroup
def test_threads_follow_a_quota_as_it_changes_and_throttling_shows(cgroup, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", partial(subprocess.Popen, preexec_fn=cgroup.join))
    from_the_operator = budget(16, 1).environment | {"LORAKEET_THREADS": ""}
    with Server(tiny_model, folder=tmp_path, env=from_the_operator) as server:

        def seen():
            server.http.post("/v1/completions", json={"prompt": "Hello", "model": "base", "max_tokens": 64})
            return server.metric("lorakeet_cpu_limit_cores"), server.metric(
                "lorakeet_threads", pool="intra_op"
            )

        assert seen() == (1.5, 1)
        cgroup.limit("2")
        wait_until(lambda: seen() == (2, 2))
        before = server.metric("lorakeet_cpu_throttled_periods_total")
        cgroup.limit("200m")
        wait_until(lambda: seen() == (0.2, 1))
        wait_until(lambda: seen() and server.metric("lorakeet_cpu_throttled_periods_total") > before)
        assert server.metric("lorakeet_cpu_throttled_seconds_total") > 0
        cgroup.limit("2")
