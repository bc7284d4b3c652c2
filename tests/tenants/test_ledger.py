"""The arithmetic of shared limits, on a made-up clock."""

import random

import pytest

from lorakeet.api.tenants.ledger import LEASE_SECONDS, Account, Ledger
from lorakeet.common.tenants import Limits


def settle(ledger, pod, account, now, pods=2):
    account.used_at = now
    claim = account.claim(pods, now)
    account.receive(claim, ledger.settle(pod, "t", claim, now), now)


@pytest.mark.parametrize("seed", range(20))
def test_pods_never_run_more_than_the_limit_however_their_messages_interleave(seed):
    rng = random.Random(seed)
    limit, ledger = rng.choice([1, 3, 20, 60]), Ledger()
    accounts = [Account("t", Limits(concurrent_requests=limit)) for _ in range(rng.randint(2, 4))]
    in_transit, most = {}, 0
    for step in range(4000):
        pod, now = rng.randrange(len(accounts)), step / 4000
        account, action = accounts[pod], rng.random()
        if action < 0.4:
            account.used_at = now
            if account.has_slot():
                account.running += 1
                account.waiting -= account.waiting > 0
            else:
                account.waiting = rng.randint(0, 10)
        elif action < (0.45 if step // 500 % 2 else 0.7):
            account.running -= account.running > 0
        elif pod not in in_transit:
            in_transit[pod] = [account.claim(len(accounts), now)]
        elif len(in_transit[pod]) == 1:
            in_transit[pod].append(ledger.settle(str(pod), "t", in_transit[pod][0], now))
        else:
            account.receive(*in_transit.pop(pod), now)
        most = max(most, sum(each.running for each in accounts))
    assert most == limit


@pytest.mark.parametrize("pods", [1, 2, 8])
def test_saturating_pods_together_get_a_full_bucket_and_then_its_rate(pods):
    ledger, accounts = Ledger(), [Account("t", Limits(tokens_per_minute=60_000)) for _ in range(pods)]
    spent = 0
    for tick in range(1200):
        for pod, account in enumerate(accounts):
            account.wanted_tokens = 150
            settle(ledger, str(pod), account, tick / 10, pods)
            while account.has_credit(50):
                account.spend(150)  # a prompt of 50, and an answer of 100
                spent += 150
    assert spent == pytest.approx(60_000 + 2 * 60_000, abs=150 * (pods + 1))


def test_a_dead_pods_places_are_free_when_its_lease_ends():
    ledger, (dead, alive) = Ledger(), (Account("t", Limits(concurrent_requests=2)) for _ in range(2))
    dead.running, alive.waiting = 2, 1
    settle(ledger, "dead", dead, 0)
    settle(ledger, "alive", alive, LEASE_SECONDS - 0.1)
    assert not alive.has_slot()
    settle(ledger, "alive", alive, LEASE_SECONDS)
    assert alive.has_slot()


def test_a_copy_of_the_books_goes_on_under_another_clock():
    first, second, account = Ledger(), Ledger(), Account("t", Limits(tokens_per_minute=600))
    account.spend(900)
    settle(first, "a", account, 5000)
    second.mirror(first.export(5001), 7)
    newcomer = Account("t", account.limits)
    settle(second, "b", newcomer, 8)
    assert newcomer.level(8) == pytest.approx(-300 + 20)


@pytest.mark.parametrize(("limit", "level"), [(10_000, 9100), (950, 50), (100, -100)])
def test_a_changed_limit_remembers_what_was_used_but_owes_at_most_a_minute(limit, level):
    ledger, account = Ledger(), Account("t", Limits(tokens_per_minute=1000))
    account.spend(900)
    settle(ledger, "a", account, 0)
    account.set_limits(Limits(tokens_per_minute=limit))
    settle(ledger, "a", account, 0)
    assert account.level(0) == level
