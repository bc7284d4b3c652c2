"""When a change of base is held back, and what the catalog then has for each base."""

import pytest

from lorakeet_operator.plan import catalog as catalogs
from lorakeet_operator.plan.access import Access
from lorakeet_operator.plan.base_change import Fitness, assess_fitness, hold_cause
from lorakeet_operator.plan.checks import NewBase
from lorakeet_operator.plan.conditions import Cause
from lorakeet_operator.plan.revisions import CheckResults, select_revisions
from tests.operator.objects import BASE, adapter, checked, deployment, server
from tests.operator.test_catalog import EMPTY

ACCESS = Access("base", (), {})
NEW = NewBase("key", "hf://acme/new", ())
MISFIT = Fitness(misfit=Cause("IncompatibleWithNewBase", ""))
PENDING = Fitness(pending=True)
UNREAD = Fitness(failure=Cause("SourceUnavailable", ""))
READY = [server("pod", features=["preflight"])]


def crashed():
    pod = server("pod", ready=False)
    pod.body["status"]["containerStatuses"] = [{"name": "server", "state": {"terminated": {"exitCode": 1}}}]
    return [pod]


@pytest.mark.parametrize(
    ("fitness", "pods", "begun", "spec", "reason"),
    [
        (Fitness(), READY, False, {}, None),
        (PENDING, READY, False, {}, "CheckingAdapters"),
        (PENDING, READY, True, {}, None),
        (PENDING, [], False, {"autoscaling": {"minReplicas": 0, "maxReplicas": 1}}, "CheckingAdapters"),
        (PENDING, [], False, {"replicas": 0}, None),
        (PENDING, crashed(), False, {}, None),
        (PENDING, [server("old-release")], False, {}, "AdaptersNotChecked"),
        (PENDING, [server("old-release")], False, {"onIncompatibleAdapters": "Proceed"}, None),
        (UNREAD, READY, False, {}, "AdaptersNotChecked"),
        (UNREAD, READY, False, {"onIncompatibleAdapters": "Proceed"}, None),
        (MISFIT, crashed(), False, {}, "IncompatibleAdapters"),
        (MISFIT, READY, True, {}, "IncompatibleAdapters"),
        (MISFIT, [], True, {}, None),
    ],
)
def test_a_roll_is_held_only_while_that_protects_something(fitness, pods, begun, spec, reason):
    assert getattr(hold_cause(deployment(**spec), {"a": fitness}, pods, begun), "reason", None) == reason


def test_thousands_that_do_not_fit_leave_room_for_the_way_out():
    cause = hold_cause(deployment(), {f"{n:0>250}": MISFIT for n in range(2000)}, READY, False)
    assert ("and 1999 more" in cause.message, len(cause.message) < 1024) == (True, True)


def edited(**spec):
    known = CheckResults(checked("s3://bucket/old", "r1"), None)
    return select_revisions(adapter("a", **spec), known, ACCESS, BASE)


def test_an_edit_takes_over_only_where_the_served_revision_does_not_fit():
    revisions, successor = edited(), checked("s3://bucket/a", "r2")
    (served,) = assess_fitness(revisions, NEW, {}, []).checks
    assert assess_fitness(revisions, NEW, {served: successor}, []).on_new_base == revisions.served

    misfit = {served: Cause("InvalidAdapter", "too narrow")}
    waiting = assess_fitness(revisions, NEW, misfit, [])
    assert "too narrow" in waiting.misfit.message
    fitness = assess_fitness(revisions, NEW, misfit | {waiting.checks[1]: successor}, [])
    assert (fitness.on_new_base, fitness.misfit, fitness.pending) == ([successor], None, False)
    assert assess_fitness(revisions, NEW, {}, [successor]).on_new_base == [successor]


def test_each_base_gets_its_own_revision_until_its_last_pod_has_ended():
    def served(catalog):
        return [catalog.entries(base)["a"].stable.pin.revision for base in ("old", "new")]

    successor = checked("s3://bucket/a", "r2")
    bases = catalogs.Bases("old", {"a": [successor]})
    during = catalogs.next_catalog(EMPTY, [edited(sharedWith=["b"])], [], 0, bases=bases)
    switched = [select_revisions(adapter("a"), CheckResults(successor, None), ACCESS, BASE)]
    draining = catalogs.next_catalog(during, switched, [], 0, bases=catalogs.Bases("new", draining=["old"]))
    after = catalogs.next_catalog(draining, switched, [], 0, bases=catalogs.Bases("new"))
    assert [served(one) for one in (during, draining, after)] == [["r1", "r2"], ["r1", "r2"], ["r2", "r2"]]
    assert draining.entries("old")["a"].shared_with == []
