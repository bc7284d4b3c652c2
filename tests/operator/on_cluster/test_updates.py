"""`spec.revision`, `spec.refreshSeconds` and the history, on stand-in servers."""

from lorakeet_operator import kinds
from tests.operator.on_cluster.side_by_side import side_by_side
from tests.operator.tenant import adapter, deployment
from tests.support.cluster import condition, wait_for


@side_by_side
def test_a_pin_serves_its_bytes_or_nothing_and_rolling_back_is_one_edit(tenant):
    first, second = tenant.save("v1"), tenant.save("v2")
    tenant.apply(deployment(), adapter("a", "pvc://files/v1", revision=second))
    body = tenant.adapter("a", "RevisionMismatch")
    assert (first in condition(body)["message"], condition(body, "Stalled")["status"]) == (True, "True")
    assert tenant.ask("a").status_code == 404

    tenant.apply(adapter("a", "pvc://files/v1", revision=first))
    tenant.adapter("a", revision=first)
    with tenant.traffic("a") as outcomes:
        tenant.apply(adapter("a", "pvc://files/v2", revision=second))
        (past,) = tenant.adapter("a", revision=second)["status"]["history"]
        tenant.apply(adapter("a", past["source"], revision=past["revision"]))
        body = tenant.adapter("a", revision=first)
    assert set(outcomes) == {200}
    assert [one["revision"] for one in body["status"]["history"]] == [second]

    tenant.apply(adapter("a", "pvc://files/v1", revision=second))
    assert condition(tenant.adapter("a", "RevisionMismatch"), "Serving")["status"] == "False"
    wait_for(lambda: tenant.ask("a").status_code == 404)


@side_by_side
def test_a_followed_source_is_taken_up_and_a_bad_upload_leaves_the_adapter_ready(tenant):
    def following(reason):
        return tenant.until(kinds.ADAPTER, "a", lambda body: condition(body, "Following")["reason"] == reason)

    first = tenant.save("a")
    tenant.apply(deployment(), adapter("a", refreshSeconds=1))
    tenant.adapter("a", revision=first)
    with tenant.traffic("a") as outcomes:
        tenant.save("a", refuse="its weights are cut short")
        assert condition(following("InvalidAdapter"))["status"] == "True"
        assert "cut short" in tenant.event("a", "InvalidAdapter")["message"]
        (tenant.files / "a" / "weights.json").unlink()
        following("SourceNotFound")
        assert tenant.revision("a") == first

        second = tenant.save("a", retrained=True)
        tenant.adapter("a", revision=second)
        following("Listing")
        assert tenant.revision("a") == second
    assert set(outcomes) == {200}
