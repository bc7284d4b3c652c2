"""Limits that pods share over HTTP, with no operator and no gateway."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from lorakeet.api.tenants.peers import TIMEOUT_SECONDS
from lorakeet.api.tenants.quotas import OverLimitError
from lorakeet.common.tenants import Limits, Tenancy, Tenant
from tests.support.eventually import eventually
from tests.tenants.stand_in_peer import StandInPeer

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
async def start(tmp_path):
    """Starts pods that know only of those before them, as pods do that start with the operator down."""
    (tmp_path / "token").write_text("token")
    started = []

    async def start(count, discovery_url="", **limits):
        tenancy = Tenancy(tenants=[Tenant(name="t", limits=Limits(**limits))], discovery_url=discovery_url)
        for _ in range(count):
            pod = await StandInPeer(tmp_path / "token").start()
            stack.push_async_callback(pod.stop)
            pod.peers.set_urls([] if discovery_url else [each.url for each in started])
            pod.quotas.apply(tenancy)
            started.append(pod)
        return started[-count:]

    async with AsyncExitStack() as stack:
        yield start


async def joined(pods):
    await eventually(lambda: all(pod.peers.count == len(pods) for pod in pods))
    return pods


async def admit(pod, prompt=1, output=0):
    """The request's permit, or its refusal."""
    permit = pod.quotas.permit("t")
    try:
        await permit.enter()
        await permit.reserve(prompt, [output])
    except OverLimitError as error:
        permit.leave()
        return error
    return permit


async def burst(pods, each, **request):
    results = await asyncio.gather(*(admit(pod, **request) for pod in pods for _ in range(each)))
    return [result for result in results if not isinstance(result, OverLimitError)]


async def test_a_burst_at_every_pod_gets_exactly_the_limit(start):
    pods = await joined(await start(3, concurrent_requests=40))
    for permit in await burst(pods, 1):  # now every pod holds a spare
        permit.leave()
    assert len(await burst(pods, 50)) == 40


async def test_one_pod_can_use_the_whole_limit_though_others_held_a_spare(start):
    pods = await joined(await start(3, concurrent_requests=40))
    for permit in await burst(pods, 1):
        permit.leave()
    assert len(await burst(pods[1:2], 50)) == 40


async def test_a_caller_who_stays_at_its_limit_is_never_refused_as_it_moves_among_pods(start):
    pods = await joined(await start(3, concurrent_requests=1))
    for turn in range(15):
        (permit,) = await burst([pods[turn % 3]], 1)
        permit.leave()


async def test_a_burst_gets_a_minutes_tokens_and_what_it_does_not_use_comes_back(start):
    pods = await joined(await start(3, tokens_per_minute=2000))
    permits = await burst(pods, 30, prompt=10, output=190)
    assert 10 <= len(permits) <= 10 + len(pods)
    refusal = await admit(pods[1], prompt=1000)
    assert refusal.limit == "tokens_per_minute" and int(refusal.headers["Retry-After"]) > 10
    for permit in permits:
        permit.leave()
    assert len(await burst(pods[1:2], 1, prompt=1500)) == 1


async def test_retry_after_counts_tokens_that_another_pod_has_used_but_not_reported(start):
    _, one, other = await joined(await start(3, tokens_per_minute=2000))
    await burst([one], 1, prompt=1100)
    await burst([one], 1, prompt=1000)  # refused, and so it reports the first
    assert await burst([other], 1, prompt=800)
    assert int((await admit(one, prompt=1000)).headers["Retry-After"]) > 20  # 900 more tokens take 27 s


@pytest.mark.parametrize("fault", ["ends", "hangs", "resigns"])
async def test_usage_outlives_the_pod_that_counted_it(start, fault):
    leader, *others = await joined(await start(3, concurrent_requests=4, tokens_per_minute=1000))
    running = await burst(others, 1, prompt=450)
    assert len(running) == 2
    await asyncio.sleep(0.4)  # for the followers to copy the books
    if fault == "resigns":
        leader.peers.resign()
        await asyncio.sleep(0.4)
        await joined([leader, *others])
        leader.awake.clear()
        assert await asyncio.wait_for(admit(others[1], prompt=700), TIMEOUT_SECONDS - 0.5)
    else:
        await leader.stop() if fault == "ends" else leader.awake.clear()
        await joined(others)
    assert not await burst(others, 1, prompt=700)
    assert len(await burst(others, 5)) == 2
    if fault == "hangs":
        leader.awake.set()
        await joined([leader, *others])


async def test_a_pod_finds_the_leader_through_whichever_pod_the_service_picks(start):
    pods = await joined(await start(2, concurrent_requests=2))
    pods = await joined(pods + await start(1, discovery_url=pods[1].url, concurrent_requests=2))
    assert len(await burst(pods, 2)) == 2


async def test_pods_do_not_call_each_other_while_no_tenant_has_limits(start):
    pods = await start(2)
    assert len(await burst(pods, 5)) == 10
    await asyncio.sleep(0.1)
    assert [pod.exchanges for pod in pods] == [0, 0]


async def test_a_limit_counts_the_requests_that_ran_before_it_was_set(start):
    (pod,) = await start(1)
    await burst([pod], 2)
    pod.quotas.apply(Tenancy(tenants=[Tenant(name="t", limits=Limits(concurrent_requests=3))]))
    assert len(await burst([pod], 5)) == 1


@pytest.mark.parametrize(
    ("limits", "prompt"), [({"tokens_per_minute": 50}, 51), ({"concurrent_requests": 0}, 1)]
)
async def test_a_request_that_can_never_fit_is_told_not_to_retry(start, limits, prompt):
    (pod,) = await start(1, **limits)
    assert (await admit(pod, prompt)).headers["x-should-retry"] == "false"


async def test_an_answer_longer_than_its_reservation_leaves_a_debt(start):
    (pod,) = await start(1, tokens_per_minute=1200)
    permit = await admit(pod, prompt=10, output=30_000)
    for _ in range(2400):
        permit.generated(1)
    permit.leave()
    assert 55 <= int((await admit(pod)).headers["Retry-After"]) <= 61
    assert dict(permit.headers())[b"x-ratelimit-remaining-tokens"] == b"0"
