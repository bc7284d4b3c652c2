"""An adapter's life, on stand-in servers."""

from lorakeet_operator import kinds
from tests.operator.on_cluster.side_by_side import side_by_side
from tests.operator.tenant import GATEWAY, Tenant, adapter, deployment, manifest
from tests.support.cluster import condition, wait_for


def secret(name, key, labelled=True):
    labels = {"lorakeet.dev/secret": "credentials"} if labelled else {}
    return manifest(
        kinds.SECRET, name, metadata={"labels": labels}, stringData={"AWS_SECRET_ACCESS_KEY": key}
    )


@side_by_side
def test_ready_means_that_every_pod_serves_it_now(tenant):
    tenant.apply(deployment(replicas=3))
    tenant.kubectl("wait", "--for=condition=Ready", "inferencedeployment/base", "--timeout=120s")
    pods = tenant.pods()
    addresses = [tenant.address(pod) for pod in pods]
    for name in "abcde":
        revision = tenant.save(name)
        tenant.apply(adapter(name, warmReplicas=2))
        tenant.adapter(name)
        assert [tenant.revision(name, url) for url in (*addresses, None)] == [revision] * 4

    status = tenant.adapter("e", warmReplicas=2)["status"]
    assert (status["revision"], status["rank"], status["stable"]["sizeBytes"]) == (revision, 8, 1000)
    assert len(set(status["pods"]) & set(pods)) >= 2
    assert "e base True Served True 8 2" in " ".join(tenant.kubectl("get", "lora", "e").split())
    assert revision in tenant.event("e", "Served")["message"]
    assert (
        tenant.operator_metric(
            "lorakeet_operator_adapters", resource_namespace=tenant.namespace, state="ready"
        )
        == 5
    )
    assert tenant.operator_metric("lorakeet_operator_adapter_ready_seconds_count") >= 5

    tenant.kubectl("delete", "lora", "e")
    wait_for(lambda: all(tenant.ask("e", url).status_code == 404 for url in addresses))
    assert tenant.pods() == pods
    assert not any(
        tenant.get(kinds.POD, pod)["status"]["containerStatuses"][0]["restartCount"] for pod in pods
    )


@side_by_side
def test_an_edit_rolls_out_and_a_bad_one_leaves_the_old_revision_serving(tenant):
    first, second = tenant.save("v1"), tenant.save("v2")
    tenant.save("bad", refuse="layers.0.q_proj has 2048 inputs")
    tenant.apply(deployment(replicas=2), adapter("a", "pvc://files/v1"))
    tenant.adapter("a", revision=first)
    with tenant.traffic("a") as outcomes:
        tenant.apply(adapter("a", "pvc://files/v2"))
        tenant.adapter("a", revision=second)
        assert tenant.revision("a") == second

        tenant.apply(adapter("a", "pvc://files/bad"))
        body = tenant.adapter("a", "InvalidAdapter", revision=second)
        assert "2048 inputs" in condition(body)["message"]
        assert f"{second} keeps serving" in condition(body)["message"]
        assert (condition(body)["status"], condition(body, "Serving")["status"]) == ("False", "True")
        assert tenant.revision("a") == second

        third = tenant.save("v2", overwritten=True)
        tenant.apply(adapter("a", "pvc://files/v2"))
        tenant.adapter("a", revision=second)
        tenant.kubectl("annotate", "lora", "a", "lorakeet.dev/refresh=1")
        tenant.adapter("a", revision=third)
        assert tenant.revision("a") == third
    assert set(outcomes) == {200}


@side_by_side
def test_invalid_missing_and_slow_adapters_hold_back_no_valid_one(tenant):
    tenant.save("slow", seconds=600)
    tenant.save("invalid", refuse="peft_type is IA3")
    tenant.save("valid")
    slow = [adapter(f"slow-{index}", "pvc://files/slow") for index in range(12)]
    tenant.apply(deployment(), *slow, adapter("invalid"), adapter("missing"), adapter("valid"))
    tenant.adapter("valid")
    tenant.adapter("slow-0", "Checking")
    assert "IA3" in condition(tenant.adapter("invalid", "InvalidAdapter"))["message"]
    assert tenant.event("invalid", "InvalidAdapter")["type"] == "Warning"
    assert tenant.ask("invalid").status_code == 404

    tenant.adapter("missing", "SourceNotFound")
    tenant.adapter("missing", revision=tenant.save("missing"))


@side_by_side
def test_a_ready_pod_that_never_answers_keeps_an_adapter_from_no_other(tenant):
    tenant.apply(deployment(replicas=2))
    tenant.deployment()
    silent, other = tenant.pods()
    (tenant.files / "model" / silent).touch()
    revisions = {name: tenant.save(name) for name in "ab"}
    tenant.apply(*map(adapter, revisions))
    for name, revision in revisions.items():
        tenant.adapter(name, "Publishing")
        assert wait_for(lambda name=name: tenant.revision(name, tenant.address(other))) == revision
        assert tenant.ask(name, tenant.address(silent)).status_code == 404

    (tenant.files / "model" / silent).unlink()
    for name, revision in revisions.items():
        tenant.adapter(name)
        assert tenant.revision(name, tenant.address(silent)) == revision


@side_by_side
def test_an_adapter_moves_to_another_deployment(tenant):
    revision = tenant.save("a")
    tenant.apply(deployment(), deployment("other"), adapter("a"))
    tenant.adapter("a")
    tenant.apply(adapter("a", on="other"))
    tenant.adapter("a", pods=wait_for(lambda: tenant.pods(name="other")))
    assert tenant.revision("a", tenant.url("other")) == revision
    wait_for(lambda: tenant.ask("a").status_code == 404)


@side_by_side
def test_order_never_matters(tenant):
    tenant.apply(adapter("a", "s3://bucket/a", secretRef={"name": "bucket"}))
    tenant.adapter("a", "DeploymentNotFound")
    tenant.apply(deployment())
    tenant.adapter("a", "SecretNotFound")
    tenant.apply(secret("bucket", "right"))
    revision = tenant.adapter("a")["status"]["revision"]

    tenant.kubectl("delete", "infd", "base")
    assert condition(tenant.adapter("a", "DeploymentNotFound"), "Serving")["status"] == "False"
    tenant.apply(deployment())
    tenant.adapter("a", revision=revision)

    tenant.kubectl("delete", "infd", "base")
    tenant.kubectl("delete", "lora", "a", "--timeout=60s")
    assert tenant.get(kinds.ADAPTER, "a") is None


@side_by_side
def test_a_namespace_is_deleted_whole(tenant):
    tenant.save("a")
    tenant.apply(deployment(), adapter("a"))
    tenant.adapter("a")
    tenant.kubectl("delete", "namespace", tenant.namespace, "--wait=false")
    wait_for(lambda: tenant.api.get(f"/api/v1/namespaces/{tenant.namespace}").status_code == 404)
    assert tenant.operator_metric("lorakeet_operator_adapters", resource_namespace=tenant.namespace) == 0


@side_by_side
def test_the_older_of_two_claims_on_a_name_wins(tenant):
    old, young = tenant.save("z-old"), tenant.save("a-young")
    tenant.apply(deployment(), adapter("z-old", servedName="acme/x"), adapter("base", "pvc://files/z-old"))
    tenant.adapter("z-old")
    tenant.apply(adapter("a-young", servedName="acme/x"))
    assert "z-old" in condition(tenant.adapter("a-young", "NameConflict"))["message"]
    assert "the base model" in condition(tenant.adapter("base", "NameConflict"))["message"]
    assert tenant.revision("acme/x") == old

    tenant.delete(kinds.ADAPTER, "z-old")
    tenant.adapter("a-young")
    assert tenant.revision("acme/x") == young


@side_by_side
def test_an_adapter_reaches_only_its_own_namespace_and_labelled_secrets(tenant):
    stranger = Tenant(tenant.cluster)
    stranger.apply(
        secret("theirs", "right"), adapter("intruder", "s3://bucket/a", secretRef={"name": "theirs"})
    )
    tenant.apply(deployment(), secret("mine", "right"), secret("plain", "right", labelled=False))
    tenant.apply(secret("wrong", "a-wrong-credential"))
    names = ["mine", "plain", "theirs", "wrong", "base-lorakeet-admin"]
    tenant.apply(*(adapter(name, "s3://bucket/a", secretRef={"name": name}) for name in names))
    tenant.apply(adapter("keyless", "s3://bucket/a"))

    tenant.adapter("mine")
    for name in ("plain", "theirs", "base-lorakeet-admin"):
        assert "kubectl label secret" in condition(tenant.adapter(name, "SecretNotFound"))["message"]
    tenant.adapter("keyless", "SourceDenied")
    stranger.adapter("intruder", "DeploymentNotFound")
    assert tenant.ask("intruder").status_code == 404
    stranger.close()

    assert "refuses the key" in condition(tenant.adapter("wrong", "SourceDenied"))["message"]
    tenant.event("wrong", "SourceDenied")
    log = tenant.operator_log()
    assert "refuses the key" in log
    assert "a-wrong-credential" not in log + tenant.kubectl("get", "lorakeet,events", "--output=yaml")

    tenant.apply(secret("wrong", "right"))
    tenant.adapter("wrong")


@side_by_side
def test_a_claim_that_pods_cannot_use_says_what_to_change(tenant):
    folder = tenant.cluster.claim("solo", tenant.namespace, "ReadWriteOnce")
    (folder / "weights.json").write_text("{}")
    tenant.apply(deployment(), adapter("a", "pvc://solo"))
    assert "spec.adapters.claims" in condition(tenant.adapter("a", "ClaimNotMounted"))["message"]

    tenant.apply(deployment(adapters={"claims": ["solo"]}))
    tenant.adapter("a")
    tenant.apply(deployment(adapters={"claims": ["solo"]}, replicas=2))
    assert "ReadWriteMany" in condition(tenant.adapter("a", "ClaimNotShareable"))["message"]


@side_by_side
def test_names_of_the_greatest_length_work(tenant):
    base, name = "d" * 63, ".".join(["a" * 50] * 5)[:253]
    revision = tenant.save("a")
    tenant.apply(deployment(base, routing=GATEWAY), adapter(name, "pvc://files/a", on=base))
    tenant.deployment(name=base)
    tenant.adapter(name)
    assert tenant.revision(name, tenant.url(base)) == revision
    assert tenant.event(name, "Served")


@side_by_side
def test_an_adapters_warnings_are_in_its_status_and_an_event_until_it_is_replaced(tenant):
    revision = tenant.save("odd", warnings=["Its B matrices are all zero.", "x" * 5000])
    tenant.save("sound")
    tenant.apply(deployment(), adapter("a", "pvc://files/odd"))
    body = tenant.adapter("a", revision=revision)
    assert body["status"]["stable"]["warnings"] == ["Its B matrices are all zero.", "x" * 512]
    assert "Warning: Its B matrices are all zero." in condition(body)["message"]
    event = tenant.event("a", "AdapterWarning")
    assert (event["type"], revision in event["message"]) == ("Warning", True)

    tenant.apply(adapter("a", "pvc://files/sound"))
    body = tenant.adapter("a")
    assert "warnings" not in body["status"]["stable"]
    assert "Warning" not in condition(body)["message"]
