"""What the gateway does once the operator has told it whose keys are whose."""

import asyncio
import json

import pytest
from aiohttp import web

from lorakeet.common.tenants import key_digest
from lorakeet_operator.gateway.affinity import affinity
from lorakeet_operator.gateway.messages import GatewayError, unavailable_cause
from tests.support.eventually import eventually

pytestmark = pytest.mark.anyio

OWNERS = {key_digest(b"a-key"): "a", key_digest(b"b-key"): "b", key_digest(b"master-key"): ""}


def ask(deployment, name, path="/v1/completions"):
    headers = {"x-api-key": f"{name}-key"}
    return asyncio.ensure_future(
        deployment.http.post(deployment.url + path, json={"model": "base"}, headers=headers)
    )


async def add_pod(deployment, has_tenants=True):
    pod = await deployment.add_pod()
    pod.has_tenants = has_tenants
    await eventually(lambda: pod.url in [each.url for each in deployment.pool.usable(has_tenants)])
    return pod


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/responses", "/v1/messages", "/classify"])
async def test_only_a_valid_key_wakes_a_pod(deployment, path):
    await deployment.start(0)
    deployment.proxy.set_key_owners(OWNERS)
    idle = deployment.proxy.demand().idle_seconds
    assert (await ask(deployment, "wrong", path)).status == 401
    assert deployment.proxy.demand().idle_seconds > idle
    waiting = ask(deployment, "a", path)
    await eventually(lambda: deployment.proxy.demand().held == 1)
    await add_pod(deployment)
    assert (await waiting).status == 200


async def test_a_wrong_key_that_was_held_before_the_keys_were_known_is_never_reported(deployment):
    await deployment.start(0)
    waiting = ask(deployment, "wrong")
    await eventually(lambda: deployment.proxy.demand().held == 1)
    deployment.proxy.set_key_owners(OWNERS)
    demand = deployment.proxy.demand()
    assert demand.held == 0 and demand.idle_seconds > 0
    assert (await waiting).status == 401


async def test_a_wrong_key_does_not_keep_the_last_pod_alive(deployment):
    await deployment.start(0)
    deployment.proxy.set_key_owners(OWNERS)
    pod = await add_pod(deployment)

    async def refuse(request):
        return web.Response(status=401)

    pod.answer, idle = refuse, deployment.proxy.demand().idle_seconds
    assert (await ask(deployment, "wrong")).status == 401
    assert deployment.proxy.demand().idle_seconds > idle


async def test_a_pod_that_knows_no_tenants_gets_only_keys_with_full_access(deployment):
    (old,) = await deployment.start(1)
    deployment.proxy.set_key_owners(OWNERS)
    assert [(await ask(deployment, name)).status for name in ("master", "wrong")] == [200, 401]
    waiting = [ask(deployment, "a") for _ in range(6)]
    await eventually(lambda: deployment.proxy.demand().held == 6)
    new = await add_pod(deployment)
    assert {answer.status for answer in await asyncio.gather(*waiting)} == {200}
    assert (old.requests, new.requests) == (1, 6)


async def test_one_tenants_burst_leaves_room_to_hold_anothers_request(deployment):
    await deployment.start(0, max_held=3)
    deployment.proxy.set_key_owners(OWNERS)
    waiting = [ask(deployment, "a") for _ in range(3)]
    await eventually(lambda: deployment.proxy.demand().held == 3)
    assert (await ask(deployment, "a")).status == 429
    waiting.append(ask(deployment, "b"))
    await eventually(lambda: deployment.proxy.demand().held == 4)
    await add_pod(deployment)
    assert {answer.status for answer in await asyncio.gather(*waiting)} == {200}


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/messages"])
async def test_a_tenants_limit_is_not_tried_on_another_pod(deployment, path):
    pods = await deployment.start(2)

    async def limited(request):
        return GatewayError(429, "rate_limit_exceeded", "at its limit").response(path)

    for pod in pods:
        pod.answer = limited
    assert (await ask(deployment, "a", path)).status == 429
    assert sum(pod.requests for pod in pods) == 1


async def test_a_request_has_one_id_on_every_attempt_and_in_its_answer(deployment):
    seen = []

    async def decline(request):
        seen.append((request.headers["X-Request-Id"], request.headers["X-Lorakeet-Track"]))
        return web.Response(status=429)

    for pod in await deployment.start(2):
        pod.answer = decline
    answer = await deployment.http.post(
        f"{deployment.url}/v1/responses", headers={"X-Lorakeet-Track": "canary"}
    )
    assert seen == 2 * [(answer.headers["X-Request-Id"], "canary")]
    refusal = await deployment.http.get(f"{deployment.url}/admin/report", headers={"X-Request-Id": "mine"})
    assert refusal.headers["X-Request-Id"] == "mine" and "GET /admin/report" in await refusal.text()


@pytest.mark.parametrize(
    "fields",
    [{"prompt": "x" * 300}, {"instructions": "x" * 300, "input": "y"}, {"system": "x" * 300, "messages": []}],
)
def test_every_apis_prompt_has_prefixes_that_only_its_tenant_shares(fields):
    body = json.dumps({"model": "base"} | fields).encode()
    assert () != affinity(body, "a").prefixes == affinity(body, "a").prefixes != affinity(body, "b").prefixes


def test_the_gateway_writes_and_reads_errors_in_each_apis_shape():
    error = GatewayError(503, "engine_failed", "why")
    anthropic = error.response("/v1/messages")
    assert json.loads(anthropic.text) == {
        "type": "error",
        "error": {"type": "api_error", "message": "why", "code": "engine_failed"},
    }
    assert (
        unavailable_cause(anthropic)
        == unavailable_cause(error.response("/v1/completions"))
        == "engine_failed"
    )
    named = [
        b"event: error\n" in error.event(path)
        for path in ("/v1/messages", "/v1/responses", "/v1/completions")
    ]
    assert named == [True, True, False]
