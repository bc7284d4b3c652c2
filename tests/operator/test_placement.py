from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet_operator.plan.placement import WARM_SHARE, PlacementRequest, place


def again(requests, placed):
    return [request._replace(placed_on=placed[request.name]) for request in requests]


def pods(count, budget=10_000):
    return {f"pod-{index}": budget for index in range(count)}


def loads(placed):
    return Counter(pod for chosen in placed.values() for pod in chosen)


REQUESTS = [PlacementRequest(f"adapter-{index}", size=10, copies=1) for index in range(120)]


def test_a_pod_with_more_free_memory_takes_more():
    taken = loads(place(REQUESTS, {"small": 1000, "large": 2000}, ()))
    assert taken["large"] > 1.5 * taken["small"] > 0


def test_a_new_pod_takes_its_share_and_nothing_else_moves():
    before = place(REQUESTS, pods(3), ())
    after = place(again(REQUESTS, before), pods(4), ())
    assert set(loads(after).values()) == {30}
    assert {after[name][0] for name in after if after[name] != before[name]} == {"pod-3"}


def test_only_a_lost_pods_adapters_move():
    before = place(REQUESTS, pods(4), ())
    after = place(again(REQUESTS, before), pods(3), ())
    assert set(loads(after).values()) == {40}
    assert {before[name][0] for name in after if after[name] != before[name]} == {"pod-3"}


def test_a_restarting_pod_keeps_its_adapters():
    before = place(REQUESTS, pods(4), ())
    assert place(again(REQUESTS, before), pods(3), {"pod-3"}) == before


def test_the_pod_that_holds_an_adapter_already_keeps_it_warm():
    assert place([PlacementRequest("a", 10, 1, held_on=["pod-2"])], pods(4), ()) == {"a": ["pod-2"]}


def test_the_oldest_adapters_are_placed_first():
    placed = place(REQUESTS, pods(1, budget=100), ())
    assert [name for name, chosen in placed.items() if chosen] == [request.name for request in REQUESTS[:7]]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(0, 4)), max_size=30),
    st.lists(st.integers(100, 3000), min_size=1, max_size=6),
)
def test_a_placement_fits_and_converges(forms, budgets):
    requests = [PlacementRequest(str(index), size, copies) for index, (size, copies) in enumerate(forms)]
    budgets = {f"pod-{index}": budget for index, budget in enumerate(budgets)}
    placed = place(requests, dict(list(budgets.items())[:-1]), ())
    for _ in range(6):
        placed = place(again(requests, placed), budgets, ())
    assert place(again(requests, placed), budgets, ()) == placed
    free = {
        pod: budget * WARM_SHARE - sum(request.size for request in requests if pod in placed[request.name])
        for pod, budget in budgets.items()
    }
    assert min(free.values()) >= 0
    for request in requests:
        chosen = placed[request.name]
        assert len(set(chosen)) == len(chosen) <= request.copies
        assert len(chosen) == request.copies or all(
            free[pod] < request.size for pod in budgets if pod not in chosen
        )
