"""Clients that speak HTTP in less usual ways, and very large bodies."""

import asyncio
import json
import tracemalloc
import urllib.error
import urllib.request

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from lorakeet_operator.gateway.bodies import MAX_BODY_BYTES

pytestmark = pytest.mark.anyio


async def exchange(deployment, version, headers, body, pause=0):
    """Returns the head and the body of the response, read until the gateway closes the connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(deployment.url).port)
    lines = [f"POST /v1/completions HTTP/{version}", "Host: x", f"Content-Length: {len(body)}", *headers]
    writer.write("\r\n".join([*lines, "", ""]).encode())
    if pause:
        await asyncio.sleep(pause)
    writer.write(body)
    response = await asyncio.wait_for(reader.read(), 20)
    writer.close()
    return response.split(b"\r\n\r\n", 1)


@pytest.mark.parametrize("pause", [0, 0.05])
@pytest.mark.parametrize("upgrade", ["Upgrade: h2c", "upgrade: h2c", "Upgrade: websocket"])
async def test_an_offer_to_upgrade_is_ignored_and_the_body_arrives(deployment, upgrade, pause):
    (pod,) = await deployment.start(1)

    async def echo(request):
        return web.json_response([await request.text(), sorted(map(str.lower, request.headers))])

    pod.answer = echo
    headers = ["Connection: close, Upgrade, HTTP2-Settings", upgrade, "HTTP2-Settings: AAMAAABk"]
    _, body = await exchange(deployment, "1.1", headers, b'{"model": "base"}', pause)
    assert json.loads(body) == ['{"model": "base"}', ["content-length", "host", "via", "x-request-id"]]


@pytest.mark.parametrize("headers", [[], ["Connection: keep-alive"], ["Expect: 100-continue"]])
async def test_a_stream_over_http_1_0_is_not_chunked_and_ends_by_closing(deployment, headers):
    await deployment.start(1)
    head, body = await exchange(deployment, "1.0", headers, b'{"model": "base", "stream": true}')
    assert head.startswith(b"HTTP/1.0 200")
    assert body.startswith(b"data: {")
    assert body.endswith(b"data: [DONE]\n\n")


async def test_a_client_that_sends_all_of_an_oversized_body_before_reading_gets_its_413(deployment):
    await deployment.start(1)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="413"):
        await asyncio.to_thread(opener.open, f"{deployment.url}/v1/completions", bytes(MAX_BODY_BYTES + 1))


async def test_a_large_response_passes_through_without_being_held_in_memory(deployment):
    (pod,) = await deployment.start(1)
    piece, pieces = bytes(1 << 20), 64

    async def large(request):
        response = web.StreamResponse(headers={"Content-Length": str(pieces * len(piece))})
        await response.prepare(request)
        for _ in range(pieces):
            await response.write(piece)
        return response

    pod.answer = large
    tracemalloc.start()
    try:
        async with deployment.post() as answer:
            received = sum([len(chunk) async for chunk in answer.content.iter_any()])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert received == answer.content_length == pieces * len(piece)
    assert peak < received / 4


async def test_a_large_response_that_is_cut_off_does_not_look_whole(deployment):
    (pod,) = await deployment.start(1)

    async def cut_off(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(bytes(8 << 20))
        request.transport.close()
        return response

    pod.answer = cut_off
    async with deployment.post() as answer:
        with pytest.raises(aiohttp.ClientPayloadError):
            await answer.read()
