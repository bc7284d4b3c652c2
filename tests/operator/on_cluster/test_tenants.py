"""Teams in namespaces of their own on one deployment, on stand-in servers."""

from contextlib import closing

from lorakeet_operator import kinds
from tests.operator.on_cluster.side_by_side import side_by_side
from tests.operator.on_cluster.test_adapters import secret
from tests.operator.tenant import Tenant, adapter, deployment, keys
from tests.support.cluster import condition, wait_for


def entry(name, *teams, **more):
    return {
        "name": name,
        "namespaces": [team.namespace for team in teams],
        "apiKeysSecretRef": {"name": f"{name}-keys"},
        "sources": [f"pvc://files/{name}/"],
    } | more


def answers(platform, model, key, status):
    wait_for(lambda: platform.ask(model, key=key).status_code == status, f"{status} for {model}")


def told(body):
    """An adapter's status, without its times."""
    conditions = [one | {"lastTransitionTime": ""} for one in body["status"]["conditions"]]
    return body["status"] | {"conditions": conditions}


@side_by_side
def test_a_team_is_onboarded_and_withdrawn_with_no_restart(platform):
    revision = platform.save("search/sql")
    platform.apply(deployment(), keys("search-keys", "s1", "s2"), keys("support-keys", "p1"))
    platform.deployment()
    pods = platform.pods()
    with closing(Tenant(platform.cluster)) as team:
        sql = adapter("sql", "pvc://files/search/sql", deploymentRef=platform.reference())
        team.apply(sql, adapter("lost", deploymentRef=platform.reference("absent")))
        assert told(team.adapter("sql", "NotGranted")) == told(team.adapter("lost", "NotGranted"))

        platform.apply(deployment(tenants=[entry("search", team), entry("support")]))
        team.adapter("sql", servedName="search/sql", tenant="search", revision=revision)
        assert "search/sql" in team.event("sql", "Served")["message"]
        assert not platform.every(kinds.EVENT, fieldSelector="involvedObject.kind=LoRAAdapter")
        assert [platform.ask("search/sql", key=key).status_code for key in ("s1", "p1", "")] == [
            200,
            404,
            401,
        ]

        team.patch(kinds.ADAPTER, "sql", spec={"sharedWith": ["support"]})
        team.adapter("sql")
        assert platform.ask("search/sql", key="p1").status_code == 200

        platform.apply(keys("search-keys", "s1"))
        answers(platform, "base", "s2", 401)
        platform.delete(kinds.SECRET, "support-keys")
        answers(platform, "base", "p1", 401)
        platform.deployment("ApiKeysNotFound", of="TenantsAccepted")

        platform.apply(deployment(tenants=[entry("search")]))
        assert condition(team.adapter("sql", "NotGranted"), "Serving")["status"] == "False"
        answers(platform, "search/sql", "s1", 404)

        platform.apply(deployment(tenants=[entry("search", team, limits={"adapters": 1})]))
        team.adapter("sql", revision=revision)
        team.apply(adapter("second", "pvc://files/search/sql", deploymentRef=platform.reference()))
        team.adapter("second", "AdapterLimitReached")
        team.delete(kinds.ADAPTER, "sql")
        team.adapter("second")
    assert platform.pods() == pods


@side_by_side
def test_a_team_reads_only_its_sources_and_what_its_own_secret_opens(platform):
    platform.save("support/private")
    with closing(Tenant(platform.cluster)) as team:
        on = {"deploymentRef": platform.reference()}
        search = entry("search", team, sources=["pvc://files/search/", "s3://granted/"])
        platform.apply(deployment(tenants=[search]), keys("search-keys", "s1"), secret("bucket", "right"))
        team.apply(
            adapter("claim", "pvc://files/support/private", **on),
            adapter("granted", "s3://granted/a", **on),
            adapter("own", "s3://bucket/a", secretRef={"name": "bucket"}, **on),
        )
        team.adapter("claim", "SourceNotAllowed")
        team.adapter("own", "SecretNotFound")
        team.apply(secret("bucket", "right"))
        team.adapter("own")
        team.adapter("granted")

        platform.apply(deployment(tenants=[search | {"sources": []}]))
        team.adapter("granted", "SourceDenied")
        assert platform.ask("search/granted", key="s1").status_code == 404
        assert platform.ask("search/own", key="s1").status_code == 200


@side_by_side
def test_a_pod_that_knows_no_tenants_is_handed_no_adapter(platform):
    platform.save("model", old=True)
    platform.save("search/sql")
    platform.save("own")
    with closing(Tenant(platform.cluster)) as team:
        platform.apply(deployment(tenants=[entry("search", team)]), keys("search-keys", "s1"), adapter("own"))
        team.apply(adapter("sql", "pvc://files/search/sql", deploymentRef=platform.reference()))
        platform.deployment("TenantsNotEnforced", of="TenantsAccepted")
        platform.until(kinds.ADAPTER, "own", lambda body: body["status"]["revision"])
        assert "knows tenants" in condition(team.adapter("sql", "Publishing"))["message"]
        assert [platform.ask(name).status_code for name in ("own", "search/sql")] == [404, 404]
