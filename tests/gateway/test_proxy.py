import asyncio
import io
import json
import tracemalloc

import aiohttp
import openai
import pytest
from aiohttp import web
from yarl import URL

from lorakeet_operator.gateway import bodies
from tests.support.eventually import eventually

pytestmark = pytest.mark.anyio


def answering(status):
    async def answer(request):
        return web.json_response({"status": status}, status=status, headers={"Retry-After": "7"})

    return answer


async def open_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


async def test_a_request_and_its_answer_pass_unchanged(deployment):
    (pod,) = await deployment.start(1)

    async def echo(request):
        seen = [request.method, request.raw_path, request.headers["Authorization"], await request.text()]
        return web.json_response(seen, status=418, headers={"X-Track": "canary"})

    pod.answer = echo
    url = URL(f"{deployment.url}/v1/models/acme%2Fpirate?x=%20", encoded=True)
    async with deployment.http.put(
        url, data="é{", headers={"Authorization": "Bearer key"}, expect100=True
    ) as got:
        assert (got.status, got.headers["X-Track"]) == (418, "canary")
        assert await got.json() == ["PUT", "/v1/models/acme%2Fpirate?x=%20", "Bearer key", "é{"]


async def test_an_adapter_stays_on_one_pod_until_it_is_hot(deployment):
    pods = await deployment.start(3, token_seconds=60)
    assert len({await deployment.served_by("pirate") for _ in range(10)}) == 1
    streams = await asyncio.gather(*(deployment.post("pirate", stream=True) for _ in range(24)))
    assert max(pod.running for pod in pods) <= 12
    assert all(pod.running for pod in pods)
    for stream in streams:
        stream.close()


async def test_each_event_is_forwarded_before_the_next_is_written(deployment):
    (pod,) = await deployment.start(1)
    heard = asyncio.Queue()

    async def in_lockstep(request):
        response = await open_stream(request)
        for number in range(5):
            await response.write(b"data: %d\n\n" % number)
            await heard.get()
        return response

    pod.answer = in_lockstep
    async with deployment.post() as answer:
        for number in range(5):
            assert await answer.content.readuntil(b"\n\n") == b"data: %d\n\n" % number
            heard.put_nowait(None)
        assert await answer.read() == b""


@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_that_leaves_ends_the_work_on_the_pod(deployment, stream):
    (pod,) = await deployment.start(1, token_seconds=600, load_seconds=0 if stream else 600)

    async def ask():
        async with deployment.post("pirate", stream=stream) as answer:
            await answer.read()

    asking = asyncio.create_task(ask())
    await eventually(lambda: pod.running)
    asking.cancel()
    await eventually(lambda: not pod.running and deployment.metric("requests_total", code="499"))
    assert deployment.proxy.demand().in_flight == 0


async def test_a_client_that_does_not_read_holds_back_its_pod_and_nobody_else(deployment):
    (pod,) = await deployment.start(1)
    written = []

    async def flood(request):
        response = await open_stream(request)
        for _ in range(256):
            await response.write(b"x" * (1 << 20))
            written.append(1)
        return response

    pod.answer = flood
    async with deployment.post():
        pod.answer = pod.generate
        for _ in range(200):
            await deployment.served_by()
        assert len(written) < 64


async def drop_at_once(request):
    request.transport.abort()
    return web.Response()


async def drop_after_headers(request):
    await open_stream(request)
    request.transport.close()
    return web.Response()


@pytest.mark.parametrize("fault", [drop_at_once, drop_after_headers, *map(answering, (429, 502, 503))])
async def test_another_pod_takes_over_while_no_byte_has_been_sent(deployment, fault):
    bad, good = await deployment.start(2)
    bad.answer = fault
    await deployment.hold_on(bad, "pirate")
    assert await deployment.served_by("pirate") is good
    assert bad.requests == 1


@pytest.mark.parametrize(("status", "attempts"), [(400, 1), (404, 1), (500, 1), (429, 3), (503, 3)])
async def test_the_pods_own_refusal_reaches_the_client(deployment, status, attempts):
    pods = await deployment.start(3)
    for pod in pods:
        pod.answer = answering(status)
    async with deployment.post() as answer:
        assert (answer.status, answer.headers["Retry-After"]) == (status, "7")
    assert sum(pod.requests for pod in pods) == attempts


async def test_a_name_that_one_pod_has_not_heard_of_yet_is_tried_on_another(deployment):
    behind, ahead = await deployment.start(2)
    behind.answer, ahead.catalog_number = answering(404), 2
    await deployment.hold_on(behind, "new")
    await eventually(lambda: deployment.pool.pods[ahead.url].catalog_number == 2)
    assert await deployment.served_by("new") is ahead


async def test_a_request_whose_connections_keep_breaking_is_given_up(deployment):
    pods = await deployment.start(4)
    for pod in pods:
        pod.answer = drop_at_once
    async with deployment.post() as answer:
        assert (answer.status, (await answer.json())["error"]["code"]) == (502, "no_answer")
    assert sorted(pod.requests for pod in pods) == [0, 0, 1, 1]
    assert len(deployment.pool.usable()) == 4


async def test_a_stream_cut_in_the_middle_is_an_error_and_is_not_begun_again(deployment):
    pods = await deployment.start(2, token_seconds=600)
    async with openai.AsyncOpenAI(base_url=f"{deployment.url}/v1", api_key="none", max_retries=0) as client:
        stream = await client.completions.create(model="base", prompt="", stream=True)
        url = (await anext(stream)).choices[0].text
        await next(pod for pod in pods if pod.url == url).stop()
        with pytest.raises(openai.APIError, match="lost in the middle"):
            await anext(stream)
    assert sum(pod.requests for pod in pods) == 1


async def test_a_cut_stream_does_not_look_whole_to_a_plain_client(deployment):
    (pod,) = await deployment.start(1, token_seconds=600)
    async with deployment.post(stream=True) as answer:
        await pod.stop()
        with pytest.raises(aiohttp.ClientPayloadError):
            await answer.read()


@pytest.mark.parametrize(
    "path",
    [
        "/admin",
        "/admin/report",
        "//admin/report",
        "/%61dmin/report",
        "/v1/../admin/report",
        "/admin%2Freport",
    ],
)
async def test_admin_routes_are_never_forwarded(deployment, path):
    (pod,) = await deployment.start(1)
    async with deployment.http.get(URL(deployment.url + path, encoded=True)) as answer:
        assert (answer.status, (await answer.json())["error"]["code"]) == (404, "not_found")
    assert pod.requests == 0


@pytest.mark.parametrize("declared", [True, False])
async def test_a_body_past_the_limit_is_refused(deployment, monkeypatch, declared):
    monkeypatch.setattr(bodies, "MAX_BODY_BYTES", 1000)
    (pod,) = await deployment.start(1)
    url = f"{deployment.url}/v1/completions"
    async with deployment.http.post(
        url, data=io.BytesIO(b"x" * 1001), chunked=not declared or None
    ) as answer:
        assert answer.status == 413
    assert pod.requests == 0


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(bodies, "MAX_BUFFERED_BYTES", 1000)
    monkeypatch.setattr(bodies, "SMALL_BYTES", 200)


async def test_large_bodies_share_a_limit_and_give_their_room_back(deployment, little_room):
    (pod,) = await deployment.start(1, load_seconds=600)
    waiting = asyncio.ensure_future(deployment.post("slow", prompt="x" * 900))
    await eventually(lambda: pod.running)
    async with deployment.post(prompt="x" * 900) as second:
        assert (second.status, second.headers["Retry-After"]) == (429, "1")
    assert await deployment.served_by(prompt="x" * 100) is pod
    waiting.cancel()
    await eventually(lambda: not pod.running)
    assert await deployment.served_by(prompt="x" * 900) is pod


async def test_a_stream_that_has_begun_keeps_no_body(deployment):
    await deployment.start(1, token_seconds=600)
    body = json.dumps({"model": "base", "stream": True, "prompt": "x" * (900 << 10)}).encode()
    url = f"{deployment.url}/v1/completions"
    deployment.pods[0].answer = discard_and_stream
    tracemalloc.start()
    try:
        streams = [await deployment.http.post(url, data=body) for _ in range(20)]
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [stream.status for stream in streams] == [200] * 20
    assert kept < 5 * len(body)
    for stream in streams:
        stream.close()


async def discard_and_stream(request):
    await request.release()
    await (await open_stream(request)).write(b"data: 1\n\n")
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    "head",
    [
        b"GET /v1/models HTTP/1.1\r\nX-User: caf\xe9",
        b"GET /v1/models/caf\xe9 HTTP/1.1",
        b"GET /v1/models?%zz=\xc3\xa9 HTTP/1.1",
        b"GET /v1/%ff%00 HTTP/1.1",
        b"GET http://127.0.0.1/v1/models HTTP/1.1",
        b"GET /v1/models HTTP/1.1\r\nCookie: =;\x7f\r\nAuthorization: ",
        b"GET /v1/models HTTP/1.0",
        b"HEAD /v1/models HTTP/1.1",
        b"OPTIONS * HTTP/1.1",
        b"POST /v1/completions HTTP/1.1\r\nContent-Encoding: gzip\r\nContent-Length: 0",
        b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nnonsense",
        b"GET /v1/models HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: h2c",
    ],
)
async def test_an_odd_request_is_no_server_error(deployment, head):
    (pod,) = await deployment.start(1)
    pod.answer = answering(200)
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(deployment.url).port)
    writer.write(head.replace(b"\r\n", b"\r\nHost: x\r\n", 1) if b"\r\n" in head else head + b"\r\nHost: x")
    writer.write(b"\r\n\r\n")
    assert int((await asyncio.wait_for(reader.readline(), 20)).split()[1]) in (200, 400, 404)
    writer.close()
