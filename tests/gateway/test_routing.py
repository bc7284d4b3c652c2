import json
import random

import pytest

from lorakeet.common.routing import Occupancy
from lorakeet_operator.gateway.affinity import MAX_PARSED_BYTES, Affinity, affinity
from lorakeet_operator.gateway.routing import LIGHT_LOAD, PREFIXES_PER_POD, Pod, choose


def pods_of(*holdings):
    pods = [Pod(f"http://pod-{index}") for index in range(len(holdings))]
    for pod, models in zip(pods, holdings, strict=True):
        pod.observe(Occupancy(url=pod.url, ready=True, models=models), own_requests=0)
    return pods


def wanting(**body):
    return affinity(json.dumps({"model": "a", **body}).encode())


def test_a_pod_that_holds_the_adapter_is_preferred_to_an_idle_one():
    pods = pods_of([], ["a"], [])
    pods[1].in_flight = 1
    assert choose(pods, wanting()) == (pods[1], "adapter")


def test_gateways_agree_on_the_pod_for_a_cold_adapter_and_few_move_when_a_pod_goes():
    pods, names = pods_of(*[[]] * 5), [Affinity(f"adapter-{n}") for n in range(500)]
    homes = [choose(pods, name)[0] for name in names]
    assert homes == [choose(pods[::-1], name)[0] for name in names]
    assert min(map(homes.count, pods)) > 70
    after = [choose(pods[1:], name)[0] for name in names]
    assert all(old is new or old is pods[0] for old, new in zip(homes, after, strict=True))


def test_no_choice_takes_a_pod_past_the_bound():
    rng, pods = random.Random(0), pods_of(["hot"], [], [], [])
    for total in range(1, 400):
        wanted = Affinity("hot" if rng.random() < 0.9 else f"cold-{total}")
        pod, _ = choose(pods, wanted)
        pod.record_request(wanted)
        pod.in_flight += 1
        assert pod.load <= max(LIGHT_LOAD, 1.5 * total / 4)
    assert all(pod.holds("hot") for pod in pods)


def test_requests_from_other_gateways_count_and_its_own_count_once():
    (pod,) = pods_of([])
    pod.in_flight = 2
    pod.observe(Occupancy(url=pod.url, ready=True, requests=7), own_requests=2)
    assert pod.load == 7


def test_a_conversation_returns_to_the_pod_with_the_longest_prefix():
    pods = pods_of(["a"], ["a"], ["a"])
    system, turn = {"role": "system", "content": "s" * 600}, {"role": "user", "content": "u" * 900}
    pods[0].record_request(wanting(messages=[system]))
    pods[1].record_request(wanting(messages=[system, turn]))
    pods[1].in_flight = 1
    assert choose(pods, wanting(messages=[system, turn, turn])) == (pods[1], "prefix")


@pytest.mark.parametrize("other", [{"model": "b"}, {"cache_salt": "tenant"}, {"prompt": "y" + "x" * 999}])
def test_a_prefix_belongs_to_its_model_and_its_salt(other):
    first, second = wanting(prompt="x" * 1000), wanting(**{"prompt": "x" * 1000} | other)
    assert first.prefixes
    assert not set(first.prefixes) & set(second.prefixes)


def test_an_adapter_that_a_pod_has_evicted_is_forgotten():
    (pod,) = pods_of([])
    pod.record_request(wanting())
    held = []
    for _ in range(2):
        pod.observe(Occupancy(url=pod.url, ready=True), own_requests=0)
        held.append(pod.holds("a"))
    assert held == [True, False]


def test_old_prefixes_are_forgotten():
    (pod,) = pods_of([])
    for number in range(PREFIXES_PER_POD + 1):
        pod.record_request(Affinity("a", (number,)))
    assert [pod.shared_prefixes(Affinity("a", (number,))) for number in (0, 1)] == [0, 1]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"model": 1}',
        b'{"model": "\xff"}',
        b'{"model": "\\ud800"}',
        b'{"prompt":' + b"[" * 10**5,
    ],
)
def test_a_body_that_cannot_be_read_has_no_affinity(body):
    assert affinity(body) == Affinity()


@pytest.mark.parametrize("order", [["model", "prompt"], ["prompt", "model"]])
def test_a_body_too_large_to_parse_is_still_routed_by_its_model(order):
    fields = {"model": "acme/pirate", "prompt": "x" * MAX_PARSED_BYTES}
    body = json.dumps({key: fields[key] for key in order}).encode()
    unparsable = body.replace(b"xx", b'x"', 1)
    assert [affinity(one).model for one in (body, unparsable)] == ["acme/pirate"] * 2
    assert affinity(body).prefixes == affinity(body + b" ").prefixes != ()
