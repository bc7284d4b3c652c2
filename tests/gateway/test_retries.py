"""A request that may have killed a pod does not reach all the others."""

import asyncio

import openai
import pytest
from aiohttp import web

from tests.support.eventually import eventually

pytestmark = pytest.mark.anyio


def unavailable(message, code=None):
    return web.json_response({"error": {"message": message, "code": code}}, status=503)


async def crashes(pod, request):
    await pod.stop_listening()
    request.transport.abort()
    return web.Response()


async def hangs(pod, request):
    pod.awake.clear()
    await asyncio.Event().wait()


async def engine_fails(pod, request):
    pod.ready = False
    return unavailable("rank 0 was killed", "engine_failed")


async def engine_of_the_first_release_fails(pod, request):
    pod.ready = False
    return unavailable("the engine has stopped; the server's log says why")


async def crashes_behind_a_sidecar(pod, request):
    await pod.stop_listening()
    return web.Response(status=503, text="upstream connect error")


async def drains(pod, request):
    pod.ready = False
    return unavailable("the server is shutting down")


async def drains_and_exits(pod, request):
    await pod.stop_listening()
    return unavailable("the server is shutting down")


def on_request(pod, fault):
    pod.answer = lambda request: fault(pod, request)


DEATHS = [crashes, hangs, engine_fails, engine_of_the_first_release_fails, crashes_behind_a_sidecar]


@pytest.mark.parametrize("death", DEATHS)
@pytest.mark.parametrize(("replicas", "killed"), [(1, 1), (2, 1), (3, 2), (5, 2)])
async def test_a_deadly_request_reaches_two_pods_at_most_and_never_the_last(
    deployment, death, replicas, killed
):
    pods = await deployment.start(replicas, timeout_seconds=0.25 if death is hangs else 20)
    for pod in pods:
        on_request(pod, death)
    # With the client's own retries on, as they are by default.
    async with openai.AsyncOpenAI(base_url=f"{deployment.url}/v1", api_key="none") as client:
        with pytest.raises(openai.InternalServerError, match="not retried further") as error:
            await client.completions.create(model="base", prompt="")
    assert (error.value.code, sum(pod.requests for pod in pods)) == ("pod_lost", killed)


@pytest.mark.parametrize("death", DEATHS)
async def test_a_bystander_on_a_pod_that_dies_is_served_by_another(deployment, death):
    dying, *others = await deployment.start(3, timeout_seconds=0.5 if death is hangs else 20)
    on_request(dying, death)
    await deployment.hold_on(dying, "pirate")
    assert await deployment.served_by("pirate") in others
    assert dying.requests == 1


@pytest.mark.parametrize("fault", [drains, drains_and_exits])
async def test_a_request_that_a_draining_pod_declines_goes_even_to_the_last_pod(deployment, fault):
    leaving, last = await deployment.start(2)
    on_request(leaving, fault)
    await deployment.hold_on(leaving, "pirate")
    assert await deployment.served_by("pirate") is last


async def test_a_request_cut_off_by_a_pods_deletion_waits_for_its_replacement(deployment):
    (old,) = await deployment.start(1)
    await deployment.pool.set_endpoints([old.url])
    await deployment.pool.set_endpoints([])
    on_request(old, crashes)
    asking = asyncio.create_task(deployment.served_by())
    await eventually(lambda: deployment.proxy.demand().held)
    assert await deployment.add_pod() is await asking


async def test_a_request_sent_to_a_pod_that_had_hung_already_goes_even_to_the_last_pod(deployment):
    hung, last = await deployment.start(2, timeout_seconds=1)
    await deployment.hold_on(hung, "pirate")
    hung.awake.clear()
    await eventually(lambda: hung.stalled >= 2)  # a probe, and perhaps a call through the Service
    assert await deployment.served_by("pirate") is last
