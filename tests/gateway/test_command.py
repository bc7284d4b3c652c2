import asyncio
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

from benchmarks.stand_in_pod import TOKEN
from lorakeet.common.routing import Demand
from tests.support.eventually import eventually

pytestmark = pytest.mark.anyio

GATEWAY = [str(Path(sys.executable).with_name("lorakeet-operator")), "gateway"]


async def test_the_command_routes_reports_and_drains(deployment, token_file, tmp_path):
    pod, http = await deployment.add_pod(), deployment.http
    flags = [f"--servers={deployment.service}", f"--admin-token-file={token_file}", "--port=0"]
    log, finish = tmp_path / "log", asyncio.Event()

    async def slow(request):
        await finish.wait()
        return web.Response(text="whole")

    with log.open("w") as stream:
        process = subprocess.Popen(
            ["sh", "-c", 'ulimit -Sn 256; exec "$@"', "sh", *GATEWAY, *flags, "--private-port=0"],
            stderr=stream,
        )
    try:
        ports = await eventually(lambda: re.search(r"port (\d+); the private port is (\d+)", log.read_text()))
        deployment.url, private = (f"http://127.0.0.1:{port}" for port in ports.groups())
        assert await deployment.served_by() is pod
        soft_limit, hard_limit = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
        assert soft_limit == hard_limit > 256
        listing = {"url": f"{private}/admin/pods", "json": {"urls": [pod.url]}}
        assert (await http.put(**listing)).status == 401
        answer = await http.put(**listing, headers={"Authorization": f"Bearer {TOKEN}"})
        assert Demand.model_validate_json(await answer.read()).pods == [pod.url]
        metrics = await (await http.get(f"{private}/metrics")).text()
        assert 'lorakeet_gateway_requests_total{code="200"} 1.0' in metrics
        assert 'lorakeet_gateway_pods{state="ready"} 1.0' in metrics
        assert (await http.get(f"{private}/ready")).status == 200

        pod.answer = slow
        asking = asyncio.ensure_future(deployment.post())
        await eventually(lambda: pod.running)
        process.terminate()
        await eventually(lambda: "No longer listening" in log.read_text())
        assert (await http.get(f"{private}/ready")).status == 503
        finish.set()
        assert await (await asking).text() == "whole"
        await eventually(lambda: process.poll() == 0)
    finally:
        process.kill()
        process.wait()
