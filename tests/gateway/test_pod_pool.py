import asyncio

import pytest

from tests.support.eventually import eventually

pytestmark = pytest.mark.anyio


async def test_a_replaced_pod_is_found_with_no_word_from_the_operator(deployment):
    (old,) = await deployment.start(1)
    old.ready = False
    await old.stop()
    new = await deployment.add_pod()
    assert await deployment.served_by() is new
    await eventually(lambda: list(deployment.pool.pods) == [new.url])


async def test_a_pod_that_the_operator_drops_is_used_only_as_a_last_resort(deployment):
    leaving, staying = await deployment.start(2)
    await deployment.hold_on(leaving, "pirate")
    await deployment.pool.set_endpoints([leaving.url, staying.url])
    await deployment.pool.set_endpoints([staying.url])
    assert await deployment.served_by("pirate") is staying
    staying.ready = False
    assert await deployment.served_by("pirate") is leaving


async def test_a_pod_that_refuses_the_token_gets_no_request(deployment, token_file, caplog):
    (pod,) = await deployment.start(1, hold_seconds=0)
    token_file.write_text("another deployment's")
    await eventually(lambda: not deployment.pool.usable())
    async with deployment.post() as answer:
        assert (answer.status, pod.requests) == (503, 0)
    await eventually(lambda: "the same admin token" in caplog.text)


async def test_requests_on_a_hung_pod_move_to_another(deployment):
    hung, *others = await deployment.start(3, timeout_seconds=0.5)
    await deployment.hold_on(hung, "pirate")
    hung.awake.clear()
    assert await deployment.served_by("pirate") in others


async def test_at_zero_pods_requests_are_held_reported_and_then_served(deployment):
    await deployment.start(0)
    assert deployment.proxy.demand().idle_seconds > 0
    held = [asyncio.create_task(deployment.served_by()) for _ in range(4)]
    await eventually(lambda: deployment.proxy.demand().held == 4)
    assert deployment.proxy.demand().idle_seconds == 0
    held.pop().cancel()
    await eventually(lambda: deployment.proxy.demand().held == 3)
    pod = await deployment.add_pod()
    assert await asyncio.gather(*held) == [pod] * 3
    assert (deployment.proxy.demand().held, deployment.proxy.demand().pods) == (0, [pod.url])


async def test_a_request_that_meets_the_last_pod_draining_waits_for_the_next(deployment):
    (old,) = await deployment.start(1)
    old.ready = False
    asking = asyncio.create_task(deployment.served_by())
    await eventually(lambda: deployment.proxy.demand().held)
    assert await deployment.add_pod() is await asking


async def test_holding_ends_in_time(deployment):
    await deployment.start(0, hold_seconds=0.1)
    async with deployment.post() as answer:
        assert (answer.status, (await answer.json())["error"]["code"]) == (503, "no_ready_pod")


async def test_only_so_many_are_held(deployment):
    await deployment.start(0, max_held=1)
    first = asyncio.create_task(deployment.served_by())
    await eventually(lambda: deployment.proxy.demand().held)
    async with deployment.post() as answer:
        assert (answer.status, answer.headers["Retry-After"]) == (429, "1")
    first.cancel()


@pytest.mark.parametrize("path", ["/health", "/ready", "/metrics"])
async def test_a_probe_or_a_scrape_wakes_no_pod(deployment, path):
    await deployment.start(0)
    before = deployment.proxy.demand().idle_seconds
    async with deployment.http.get(deployment.url + path) as answer:
        assert answer.status == 503
    assert deployment.proxy.demand().idle_seconds > before
    assert deployment.metric("hold_seconds_count") == 0


async def test_a_rolling_update_and_a_scale_down_fail_no_request(deployment):
    old = list(await deployment.start(3, token_seconds=0.002))
    answers, done = [], asyncio.Event()

    async def client(number):
        while not done.is_set():
            async with deployment.post(f"adapter-{number}", stream=True, max_tokens=5) as answer:
                answers.append((answer.status, (await answer.text()).count("data: ")))

    async def replace(pod, with_another):
        if with_another:
            new = await deployment.add_pod(token_seconds=0.002)
            await eventually(lambda: new.url in deployment.pool.pods)
        seen, pod.ready = len(answers), False
        # Like a real server, it answers 503 for a moment. One that vanishes with no sign has crashed.
        view = deployment.pool.pods[pod.url]
        await eventually(lambda: not view.ready and not pod.running)
        await pod.stop()
        await eventually(lambda: len(answers) > seen + 20)

    clients = [asyncio.create_task(client(number)) for number in range(8)]
    for pod in old:
        await replace(pod, with_another=True)
    for pod in deployment.pods[3:5]:
        await replace(pod, with_another=False)
    done.set()
    await asyncio.gather(*clients)
    assert set(answers) == {(200, 6)}
