"""Events, lists and the answers to writes race. The cache must end as the cluster is."""

import itertools

import pytest

from lorakeet_operator import kinds
from lorakeet_operator.reconcile.cache import Key, ObjectCache

KEY = Key("team", "a")


def body(version, on="base"):
    metadata = {"namespace": "team", "name": "a", "resourceVersion": str(version)}
    return {"metadata": metadata, "spec": {"deploymentRef": {"name": on}}}


def put(version):
    return lambda cache: cache.put(kinds.ADAPTER, body(version))


def removed(version):
    return lambda cache: cache.remove(kinds.ADAPTER, KEY, version)


def listed(at, *versions):
    return lambda cache: cache.replace(kinds.ADAPTER, None, [body(version) for version in versions], at)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([put(9), put(10), listed(9, 9)], [body(10)]),
        ([put(9), removed(10), listed(9, 9)], []),
        ([put(9), listed(12)], []),
        ([put(9), removed(10), put(11), listed(10)], [body(11)]),
    ],
    ids=["changed", "deleted", "deleted unseen", "made anew"],
)
def test_any_order_of_arrival_gives_the_same_end(steps, expected):
    for order in itertools.permutations(steps):
        cache = ObjectCache(lambda _: None)
        for step in order:
            step(cache)
        assert cache.group(kinds.ADAPTER, Key("team", "base")) == expected


def test_an_adapter_that_moves_enqueues_both_deployments():
    woken = []
    cache = ObjectCache(woken.append)
    cache.put(kinds.ADAPTER, body(1))
    cache.put(kinds.ADAPTER, body(2, on="other"))
    assert [key.name for key in woken] == ["base", "base", "other"]
    assert cache.group(kinds.ADAPTER, Key("team", "base")) == []
