"""Which tenants and keys are in force, and which adapters a deployment takes from whom."""

import random

import pytest

from lorakeet.common.catalog import Admitted, Catalog, Pin, Refusal
from lorakeet.common.tenants import Tenancy, key_digest
from lorakeet_operator.plan import catalog as catalogs
from lorakeet_operator.plan.access import Access
from lorakeet_operator.plan.grants import NOT_GRANTED, exclusions, vouched
from lorakeet_operator.plan.revisions import CheckResults, select_revisions
from lorakeet_operator.plan.tenants import MAX_KEYS, TenantPlan, plan_tenants
from lorakeet_operator.render import secrets
from lorakeet_operator.render.workload import WorkloadState, render
from lorakeet_operator.resources.tenant import TenantSpec
from tests.operator.objects import BASE, SETTINGS, adapter, checked, deployment, server
from tests.operator.test_catalog import EMPTY, status

KEYS = {"a": {"k": b"key-a"}, "b": {"k": b"key-b"}, "all": {"k": b"key-all"}}


def entry(name, **more):
    return {"name": name, "namespaces": [f"team-{name}"], "apiKeysSecretRef": {"name": name}} | more


def plan(*tenants, last=None, keys=KEYS, **spec):
    return plan_tenants(deployment(tenants=list(tenants), **spec).spec, last or TenantPlan(), keys)


def owner(planned, key):
    return planned.tenancy.key_owners().get(key_digest(key))


def access(name, secrets=None, **spec):
    tenant = TenantSpec.model_validate({"name": name} | spec)
    return Access("base", ["files"], secrets or {}, tenant, foreign_namespace=f"team-{name}")


def served(one, rights, revision="r1"):
    known = CheckResults(checked(one.spec.source, revision, secret_name=one.secret_name), None)
    return select_revisions(one, known, rights, BASE)


def test_no_list_needs_no_key_and_an_empty_list_takes_none():
    assert plan_tenants(deployment().spec, plan(entry("a")), {}) == TenantPlan()
    assert plan(last=plan(entry("a"))).tenancy == Tenancy()


def test_a_key_saved_by_an_editor_reads_as_a_clean_one():
    planned = plan(entry("a"), keys={"a": {"k": b"\xef\xbb\xbfkey-a\r\n"}})
    assert (owner(planned, b"key-a"), planned.problem) == ("a", None)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (entry("b", namespaces=["team-a"]), "Tenants a and b both list the namespace team-a"),
        (entry("b", sources=["s3://x/", "s3://x/../y"]), "Tenant b, sources[1]"),
        (entry("b", sources=[""]), "Tenant b, sources[0]"),
        (entry("b", apiKeysSecretRef={"name": "a"}), "tenant a (Secret a, value k) and tenant b"),
        (
            entry("b", apiKeysSecretRef={"name": "all"}),
            "spec.apiKeysSecretRef (Secret all, value k) and tenant b",
        ),
    ],
)
def test_an_invalid_list_names_its_entry_and_leaves_the_last_good_one_or_nobody(second, words):
    full = {"apiKeysSecretRef": {"name": "all"}}
    good = plan(entry("a"), **full)
    refused = plan(entry("a"), second, last=good, **full)
    assert (refused.accepted, refused.tenancy) == (good.accepted, good.tenancy)
    assert words in refused.problem.message
    assert plan(entry("a"), second, **full).tenancy == Tenancy(full_access=[key_digest(b"key-all")])


def test_a_key_is_withdrawn_while_the_list_is_invalid():
    invalid = (entry("a"), entry("b", namespaces=["team-a"]))
    assert owner(plan(*invalid, last=plan(entry("a")), keys=KEYS | {"a": {}}), b"key-a") is None


def test_a_key_copied_to_a_second_secret_stays_with_its_tenant_and_holds_back_no_withdrawal():
    good, copied = plan(entry("a"), entry("b")), KEYS | {"b": {"k": b"key-b", "copy": b"key-a"}}
    planned = plan(entry("a", namespaces=[]), entry("b"), last=good, keys=copied)
    assert (owner(planned, b"key-a"), owner(planned, b"key-b")) == ("a", "b")
    assert (planned.problem.reason, list(planned.by_namespace)) == ("SharedApiKey", ["team-b"])
    assert "key-a" not in planned.problem.message

    both = {"a": {"k": b"new"}, "b": {"k": b"new"}}
    assert owner(plan(entry("a"), entry("b"), last=good, keys=both), b"new") is None


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (None, "ApiKeysNotFound"),
        ({"k": b"two\nkeys"}, "InvalidApiKeys"),
        ({"k": b" "}, "InvalidApiKeys"),
        ({str(n): b"%d" % n for n in range(MAX_KEYS)}, "InvalidApiKeys"),
    ],
)
def test_one_tenants_bad_secret_costs_no_other_its_keys(data, reason):
    planned = plan(entry("a"), entry("b"), keys=KEYS | {"a": data})
    assert (planned.problem.reason, "tenant a" in planned.problem.message) == (reason, True)
    assert planned.tenancy.key_owners() == {key_digest(b"key-b"): "b"}


@pytest.mark.parametrize("tenants", [[], [entry("a", limits={"adapters": 0}, weight=0.5)]])
def test_the_last_good_list_is_stored_with_the_catalog(tenants):
    planned = plan(*tenants)
    stored = secrets.StoredCatalog(
        Catalog(number=1, tenancy=planned.tenancy), {}, secrets.Notes(tenants=planned.accepted)
    )
    assert secrets.read_catalog_secret(secrets.catalog_secret(deployment(), stored)) == stored


def test_tenants_change_no_pod_and_open_the_default_network_policy_to_their_namespaces():
    def objects(namespaces, **spec):
        state = WorkloadState(1, pods_ip="10.0.0.1", tenant_namespaces=namespaces)
        found = render(deployment(networkPolicy={}, **spec), SETTINGS, state).objects
        return {(one["kind"], one["metadata"]["name"]): one for one in found}

    without, within = objects([]), objects(["team-a"], tenants=[entry("a")])
    (changed,) = (one for key, one in within.items() if one != without[key])
    assert changed["spec"]["ingress"][0]["from"][-1]["namespaceSelector"]["matchExpressions"] == [
        {"key": "kubernetes.io/metadata.name", "operator": "In", "values": ["team-a"]}
    ]


def test_nobody_takes_a_tenants_name_and_its_limit_counts_all_its_namespaces():
    a, b = access("a", limits={"adapters": 2}), access("b")
    accesses = {"team": Access("base", (), {}), "team-a": a, "also-a": a, "team-b": b}
    adapters = [
        adapter("squatter", servedName="a/sql"),
        adapter("sql", "team-b", servedName="a/sql"),
        adapter("sql", "stranger"),
        adapter("sql", "team-a"),
        adapter("sql", "also-a"),
        adapter("base", "also-a"),
        adapter("third", "team-a"),
        adapter("plain", servedName="acme/sql"),
    ]
    excluded = exclusions(adapters, accesses, ["base"], [a.tenant, b.tenant])
    assert {uid: cause.reason for uid, cause in excluded.items()} == {
        "team/squatter": "NameConflict",
        "stranger/sql": NOT_GRANTED.reason,
        "also-a/sql": "NameConflict",
        "team-a/third": "AdapterLimitReached",
    }
    assert b.served_name(adapters[1]) == "b/a/sql"


@pytest.mark.parametrize("source", ["pvc://files/b/x", "pvc://files/a-too", "pvc://files", "pvc://absent/a"])
def test_a_claim_outside_a_tenants_sources_is_refused_alike_whether_or_not_it_is_mounted(source):
    rights = access("a", sources=["pvc://files/a"])
    assert rights.source_problem(source) == rights.source_problem("pvc://files/b")
    assert rights.source_problem(source).reason == "SourceNotAllowed"
    assert rights.source_problem("pvc://files/a/x") is None


def test_secrets_of_one_name_in_two_namespaces_stay_apart():
    adapters = [
        served(adapter("x", secretRef={"name": "s"}), access(name, {"s": {"HF_TOKEN": name}}))
        for name in "ab"
    ]
    catalog = catalogs.next_catalog(EMPTY, adapters, [], 0)
    tokens = {one.name: catalog.secrets[one.stable.secret]["HF_TOKEN"] for one in catalog.adapters}
    assert tokens == {"a/x": "a", "b/x": "b"}


def test_a_pin_that_the_catalog_does_not_give_the_tenant_waits_for_a_confined_check():
    one, rights = adapter("x"), access("a")
    (own,) = catalogs.next_catalog(EMPTY, [served(one, rights)], [], 0).adapters
    honest, written = checked(one.spec.source, "r1"), checked(one.spec.source, "theirs")
    assert vouched(honest, rights, own, None) is honest
    for suspect in (
        vouched(written, rights, own, None),
        vouched(honest, rights, None, None),
        vouched(honest, access("b"), own, None),
        vouched(honest, rights, own, plan(entry("a", sources=["s3://bucket/"])).tenancy),
    ):
        revisions = select_revisions(one, CheckResults(suspect, None), rights, BASE)
        (check,) = revisions.checks
        assert revisions.served == []
        assert (check.candidate.pin.revision, check.candidate.confinement.tenant) == (suspect.revision, "a")

    passed = check.passed(Admitted(pin=Pin(revision="r1"), rank=8, size_bytes=1, load_seconds=0))
    assert select_revisions(one, CheckResults(suspect, None, [passed]), rights, BASE).served == [passed]


def test_a_tenant_does_not_hear_of_anothers_failure_to_load_the_same_bytes():
    adapters = [served(adapter("x"), access(name)) for name in "ab"]
    catalog = catalogs.next_catalog(EMPTY, adapters, [], 0)
    failed = {"r1": Refusal(reason="SourceDenied", message="s3://private")}
    pod = server("pod", features=["tenants"], failed=failed, failed_by_tenant={"b": failed})
    assert [status(one, catalog, [pod])[1].reason for one in adapters] == ["Served", "SourceDenied"]


def test_the_tenant_that_fills_the_catalog_is_the_one_left_out_of_it():
    noise = random.Random(0)
    credentials = {f"s{n}": {"HF_TOKEN": noise.randbytes(4000).hex()} for n in range(40)}
    greedy = access("a", credentials)
    adapters = [served(adapter(name, secretRef={"name": name}), greedy) for name in credentials]
    adapters += [served(adapter(f"x{n}"), access("b")) for n in range(50)]
    catalog = catalogs.next_catalog(EMPTY, adapters, [], 0, tenancy=Tenancy(), max_bytes=100_000)
    owners = [one.tenant for one in catalog.adapters]
    assert (0 < owners.count("a") < 40, owners.count("b")) == (True, 50)
