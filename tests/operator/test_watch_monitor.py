import pytest

from lorakeet_operator import kinds
from lorakeet_operator.reconcile.controller import Controller
from lorakeet_operator.reconcile.watch_monitor import GRACE_SECONDS, WatchMonitor
from tests.operator.objects import SETTINGS


def stalled_after(delivered, *lists):
    monitor = WatchMonitor()
    monitor.delivered(kinds.POD, None, delivered)
    for now, versions in lists:
        monitor.listed(kinds.POD, None, versions, now)
    return monitor.stalled(None) == [kinds.POD]


@pytest.mark.parametrize(
    ("lists", "stalled"),
    [
        pytest.param([(0, [3, 5]), (60, [3, 5])], False, id="nothing changes"),
        pytest.param([(0, []), (60, [])], False, id="nothing exists"),
        pytest.param([(0, [5]), (60, [5, 9])], False, id="a change has only just been seen"),
        pytest.param([(0, [9]), (GRACE_SECONDS - 1, [9])], False, id="the next list comes early"),
        pytest.param([(0, [9]), (60, [])], False, id="the object went while the watch restarted"),
        pytest.param([(0, [9]), (60, [9])], True, id="a change is not delivered"),
        pytest.param([(now, [9]) for now in range(0, 40, 2)], True, id="lists come often"),
    ],
)
def test_a_watch_has_stalled_if_it_misses_what_an_earlier_list_showed(lists, stalled):
    assert stalled_after(5, *lists) == stalled


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_health_names_a_stalled_watch_until_it_delivers(monkeypatch, anyio_backend):
    pod = {"metadata": {"namespace": "team", "name": "a", "resourceVersion": "9"}}

    class Api:
        async def list(self, kind, scope):
            return [pod] if kind is kinds.POD else [], 10

    monkeypatch.setattr("lorakeet_operator.reconcile.watch_monitor.GRACE_SECONDS", 0)
    controller = Controller(SETTINGS, Api(), None)
    await controller._list(None)
    assert controller.problem is None
    await controller._list(None)
    assert "the watch of Pod" in controller.problem
    controller.on_watch_event(kinds.POD, None, pod)
    assert controller.problem is None
