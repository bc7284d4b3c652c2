"""A change of base model, on stand-in servers."""

from lorakeet_operator import kinds
from tests.operator.on_cluster.side_by_side import side_by_side
from tests.operator.tenant import adapter, deployment
from tests.support.cluster import condition, wait_for


def start(tenant, *names):
    """A base of width 1, with adapters that fit only that width, and `any`, which fits all."""
    tenant.save("model", width=1)
    tenant.save("any")
    for name in names:
        tenant.save(name, width=1)
    tenant.apply(deployment(), *map(adapter, ("any", *names)))
    for name in ("any", *names):
        tenant.adapter(name)
    return tenant.pods()


def change_to(tenant, source, **spec):
    tenant.apply(deployment(model={"source": source}, **spec))


def progress(tenant, reason):
    return condition(tenant.deployment(reason), "Progressing")["message"]


@side_by_side
def test_a_roll_waits_for_adapters_that_do_not_fit_and_an_edited_one_switches_with_it(tenant):
    pods = start(tenant, "edited", "deleted")
    wider, retrained = tenant.save("wider", width=2), tenant.save("retrained", width=2)
    before = (tenant.ask("edited").json()["base"], tenant.revision("edited"))
    with tenant.traffic("edited") as outcomes:
        change_to(tenant, "pvc://files/wider")
        wait_for(lambda: "deleted, edited." in progress(tenant, "IncompatibleAdapters"))
        body = tenant.deployment("Serving", of="Ready", modelRevision=before[0])
        assert condition(body, "Stalled")["reason"] == "IncompatibleAdapters"
        assert tenant.operator_metric("lorakeet_operator_roll_stalled", resource_namespace=tenant.namespace)
        assert "width" in tenant.event("deleted", "IncompatibleWithNewBase")["message"]

        tenant.apply(adapter("edited", "pvc://files/retrained"))
        assert condition(tenant.adapter("edited", "WaitingForNewBase"), "Serving")["status"] == "True"
        assert tenant.pods() == pods

        tenant.delete(kinds.ADAPTER, "deleted")
        seen = {before}

        def switched():
            answer = tenant.ask("edited")
            seen.add((answer.json().get("base"), answer.headers.get("x-lorakeet-revision")))
            return tenant.get(kinds.POD, pods[0]) is None

        wait_for(switched, interval=0.05)
        assert seen == {before, (wider, retrained)}
    assert set(outcomes) == {200}
    assert not condition(tenant.deployment(modelRevision=wider), "Stalled")
    tenant.adapter("edited", revision=retrained)
    assert wider in tenant.event("any", "BaseModelChanged")["message"]


@side_by_side
def test_old_pods_admit_adapters_while_a_roll_is_stuck_and_one_that_does_not_fit_takes_it_back(tenant):
    pods = start(tenant)
    change_to(tenant, "pvc://files/typo")
    assert "pvc://files/typo" in progress(tenant, "NewBaseUnusable")
    tenant.apply(adapter("second", "pvc://files/any"))
    tenant.adapter("second")

    tenant.save("broken", width=2, refuse="its weights are cut short")
    change_to(tenant, "pvc://files/broken")
    tenant.deployment("ContainerFailed")
    revision = tenant.save("narrow", width=1)
    tenant.apply(adapter("narrow"))
    tenant.adapter("narrow", revision=revision)
    assert "narrow" in progress(tenant, "IncompatibleAdapters")
    wait_for(lambda: tenant.pods() == pods)

    tenant.apply(deployment())
    tenant.deployment()
    assert tenant.pods() == pods


@side_by_side
def test_a_base_on_another_claim_is_checked_too_and_proceed_rolls_past_what_does_not_fit(tenant):
    start(tenant, "narrow")
    (tenant.cluster.claim("models", tenant.namespace) / "weights.json").write_text('{"width": 2}')
    claims = {"adapters": {"claims": ["files"]}}
    change_to(tenant, "pvc://models", **claims)
    assert "narrow" in progress(tenant, "IncompatibleAdapters")

    change_to(tenant, "pvc://models", onIncompatibleAdapters="Proceed", **claims)
    assert condition(tenant.adapter("narrow", "InvalidAdapter"), "Serving")["status"] == "False"
    tenant.adapter("any")


def test_a_roll_stays_blocked_and_an_adapter_switches_through_restarts_of_the_operator(tenant):
    pods = start(tenant, "edited")
    wider, retrained = tenant.save("wider", width=2, seconds=3), tenant.save("retrained", width=2)
    with tenant.operator_down():
        change_to(tenant, "pvc://files/wider")
    tenant.deployment("IncompatibleAdapters")
    assert tenant.pods() == pods

    tenant.apply(adapter("edited", "pvc://files/retrained"))
    wait_for(lambda: tenant.pods() != pods, interval=0.05)
    with tenant.operator_down():
        wait_for(lambda: tenant.ask("edited").json()["base"] == wider)
        (new,) = set(tenant.pods()) - set(pods)
        assert tenant.revision("edited", tenant.address(new)) == retrained
    tenant.adapter("edited", revision=retrained)
