"""Two teams on `lorakeet serve` itself, behind the gateway."""

import shutil
from contextlib import closing

from lorakeet_operator import kinds
from tests.operator.on_cluster.test_real_servers import assert_answers_as
from tests.operator.on_cluster.test_tenants import answers, entry
from tests.operator.tenant import GATEWAY, Tenant, adapter, deployment, keys


def test_two_teams_share_a_deployment_and_see_only_their_own(cluster, tiny_model, tiny_adapters):
    with (
        closing(Tenant(cluster)) as platform,
        closing(Tenant(cluster)) as search,
        closing(Tenant(cluster)) as support,
    ):
        shutil.copytree(tiny_model, platform.files / "model")
        shutil.copytree(tiny_adapters["small"], platform.files / "search/sql")
        shutil.copytree(tiny_adapters["large"], platform.files / "support/sql")
        (platform.files / "support/link").symlink_to("../search/sql")
        tenants, on = [entry("search", search), entry("support", support)], platform.reference()
        platform.apply(
            *(keys(f"{name}-keys", name, f"{name}-2") for name in ("search", "support", "admin")),
            deployment(
                image=None, routing=GATEWAY, cpu="1", tenants=tenants, apiKeysSecretRef={"name": "admin-keys"}
            ),
        )
        search.apply(adapter("sql", "pvc://files/search/sql", deploymentRef=on))
        support.apply(
            *(adapter(name, f"pvc://files/support/{name}", deploymentRef=on) for name in ("sql", "link"))
        )
        platform.deployment()
        pods = platform.every(kinds.POD)
        search.adapter("sql")
        support.adapter("sql")
        support.adapter("link", "SourceDenied")

        def listed(key):
            answer = platform.http.get(
                f"{platform.url()}/v1/models", headers={"Authorization": f"Bearer {key}"}
            )
            return {model["id"] for model in answer.raise_for_status().json()["data"]}

        assert listed("search") == {"base", "search/sql"}
        assert listed("admin") == {"base", "search/sql", "support/sql"}
        assert platform.ask("search/sql", key="support").status_code == 404
        assert platform.ask("base").status_code == 401
        platform.http.headers["Authorization"] = "Bearer support"
        assert_answers_as(platform, "support/sql", tiny_model, tiny_adapters["large"])

        search.patch(kinds.ADAPTER, "sql", spec={"sharedWith": ["support"]})
        search.adapter("sql")
        assert_answers_as(platform, "search/sql", tiny_model, tiny_adapters["small"])

        platform.apply(keys("support-keys", "support"), keys("admin-keys", "admin"))
        answers(platform, "base", "support-2", 401)
        answers(platform, "base", "admin-2", 401)
        platform.patch(kinds.INFERENCE_DEPLOYMENT, "base", spec={"tenants": tenants[1:]})
        answers(platform, "base", "search", 401)
        answers(platform, "search/sql", "admin", 404)
        assert platform.every(kinds.POD) == pods
