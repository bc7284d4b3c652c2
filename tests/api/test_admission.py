"""Who is refused when the queue, or the memory for answers, is full."""

import contextlib
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet.api.admission import MemoryBudget, QueueBudget, Ticket
from lorakeet.api.errors import ApiError


def admit(budget, flow, amount, priority=0, started=False):
    ticket = Ticket(flow, on_evict=lambda: None, priority=priority)
    budget.acquire(ticket, amount)
    ticket.started = started
    return ticket


def test_a_lone_flow_gets_the_whole_queue_and_no_more():
    queue = QueueBudget(10)
    first = admit(queue, "batch", 10)
    with pytest.raises(ApiError, match="queue is full"):
        admit(queue, "batch", 1)
    first.release()
    admit(queue, "batch", 10)


def test_a_full_queue_ends_up_divided_by_weight():
    queue, tickets = QueueBudget(40), []
    for flow, weight in [("light", 1)] * 40 + [("heavy", 3), ("light", 1)] * 100:
        with contextlib.suppress(ApiError):
            queue.acquire(ticket := Ticket(flow, on_evict=lambda: None, weight=weight), 1)
            tickets.append(ticket)
    assert Counter(ticket.flow for ticket in tickets if not ticket.eviction) == {"light": 10, "heavy": 30}


def test_a_quiet_flow_displaces_the_least_urgent_waiting_request_of_the_largest_flow():
    queue = QueueBudget(10)
    tickets = [
        admit(queue, "batch", 2, priority=9, started=True),
        admit(queue, "batch", 2, priority=1),
        admit(queue, "batch", 2, priority=1),
        admit(queue, "batch", 2),
        admit(queue, "medium", 2, priority=9),
    ]
    admit(queue, "quiet", 1)
    assert [each.eviction and each.eviction.status_code for each in tickets] == [None, None, 429, None, None]


def test_a_quiet_flow_is_admitted_without_cutting_off_answers_that_have_started():
    queue = QueueBudget(10)
    running = admit(queue, "batch", 10, started=True)
    admit(queue, "quiet", 1)
    assert not running.eviction
    with pytest.raises(ApiError, match="queue is full"):
        admit(queue, "another batch", 9)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abcdef"), st.integers(1, 20), st.booleans(), st.booleans())))
def test_the_queue_stays_bounded_and_only_larger_flows_lose_their_places(arrivals):
    queue, live = QueueBudget(20), {}

    def held(flow):
        return sum(amount for ticket, amount in live.items() if ticket.flow == flow)

    for flow, amount, started, oldest_ends in arrivals:
        if oldest_ends and live:
            (oldest := next(iter(live))).release()
            del live[oldest]
        try:
            ticket = admit(queue, flow, amount, started=started)
        except ApiError:
            assert queue.used + amount > 20 and not any(each.eviction for each in live)
            continue
        victims = [each for each in live if each.eviction]
        assert all(not each.started and held(each.flow) > held(flow) + amount for each in victims)
        live = {each: size for each, size in live.items() if each not in victims} | {ticket: amount}
        assert queue.used == sum(live.values()) <= 40


def test_when_memory_is_full_the_largest_answer_of_the_largest_flow_is_dropped():
    memory = MemoryBudget(100)
    tickets = [Ticket(flow, on_evict=lambda: None) for flow in ("many", "many", "one")]
    for ticket, size in zip(tickets, (31, 30, 45), strict=True):
        memory.resize(ticket, size)
    assert [bool(each.eviction) for each in tickets] == [True, False, False]
    memory.resize(tickets[0], 50)
    assert memory.used == 75


def test_a_burst_of_large_bodies_is_refused_before_it_cuts_off_a_running_answer():
    memory = MemoryBudget(100)
    running, new = (Ticket("batch", on_evict=lambda: None) for _ in range(2))
    running.started = True
    memory.resize(running, 60)
    memory.resize(new, 50)
    assert (running.eviction, new.eviction.code) == (None, "memory_full")
