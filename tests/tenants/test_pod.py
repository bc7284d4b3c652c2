"""A real server that gets its tenants as the operator sends them."""

import itertools
import json
import shutil

import pytest

from lorakeet.common.catalog import Admission, Candidate, Catalog, Entry, Pin, Report, Version
from lorakeet.common.tenants import Confinement, Limits, Tenancy, Tenant, key_digest
from tests.support.server import wait_until
from tests.tenants.asking import complete, endless, key_of, models

ADMIN = {"Authorization": "Bearer admin-token"}
SOURCES = {"search": "pvc://teams/sql", "support": "pvc://teams/tickets"}
_numbers = itertools.count(1)


def tenant(name, **fields):
    sources = [SOURCES[name]] if name in SOURCES else []
    return Tenant(name=name, key_digests=[key_digest(f"{name}-key".encode())], sources=sources, **fields)


def publish(pod, entries=(), tenants=("search", "support"), **fields):
    tenants = [tenant(each) if isinstance(each, str) else each for each in tenants]
    fields.setdefault("tenancy", Tenancy(tenants=tenants, full_access=[key_digest(b"master-key")]))
    catalog = Catalog(number=next(_numbers), adapters=entries, **fields)
    answer = pod.http.put("/admin/catalog", content=catalog.model_dump_json(), headers=ADMIN)
    wait_until(lambda: pod.http.get("/ready").status_code == 200)
    return Report.model_validate_json(answer.content)


def admit(pod, name, source, pin=None, allowed=None):
    allowed = [SOURCES[name]] if allowed is None else allowed
    candidate = Candidate(source=source, pin=pin, confinement=Confinement(tenant=name, sources=allowed))
    answer = pod.http.post(candidate.route, content=candidate.model_dump_json(), headers=ADMIN)
    return Admission.model_validate_json(answer.content)


@pytest.fixture
def sql(pod):
    return Version(source=SOURCES["search"], pin=admit(pod, "search", SOURCES["search"]).admitted.pin)


@pytest.fixture
def tickets(pod):
    return Version(source=SOURCES["support"], pin=admit(pod, "support", SOURCES["support"]).admitted.pin)


def test_a_tenant_reaches_what_it_owns_or_is_given_and_learns_only_its_own_sources(pod, sql, tickets):
    entries = [
        Entry(name="search/sql", stable=sql, tenant="search"),
        Entry(name="support/tickets", stable=tickets, tenant="support", shared_with=["search"]),
        Entry(name="house", stable=sql),
        Entry(name="public", stable=sql, shared_with=["*"]),
    ]
    assert "tenants" in publish(pod, entries).features
    shown = {
        "base": "base",
        "public": "public",
        "search/sql": sql.source,
        "support/tickets": "support/tickets",
    }
    assert models(pod, "search") == shown
    reached = [
        entry.name for entry in entries if complete(pod, "support", model=entry.name).status_code == 200
    ]
    assert reached == ["support/tickets", "public"]
    assert len(models(pod, "master")) == 5
    entries[1].shared_with = []
    publish(pod, entries, ["search"])
    assert complete(pod, "search", model="support/tickets").status_code == 404
    assert complete(pod, "support").status_code == 401


def test_the_catalogs_keys_replace_the_mounted_ones_only_while_there_are_tenants(pod):
    publish(pod)
    assert [complete(pod, key).status_code for key in ("master", "mounted", "search")] == [200, 401, 200]
    assert pod.http.get("/metrics", headers=key_of("wrong")).status_code == 401  # --metrics-need-key
    publish(pod, tenancy=None)
    assert [complete(pod, key).status_code for key in ("master", "mounted", "search")] == [401, 200, 401]


def test_a_key_that_is_withdrawn_while_its_body_arrives_is_refused(pod):
    def body():
        yield b'{"prompt": '
        publish(pod, tenants=["support"])
        yield b'"Hello"}'

    publish(pod)
    headers = key_of("search") | {"Content-Type": "application/json"}
    assert pod.http.post("/v1/completions", content=body(), headers=headers).status_code == 401


def test_knowing_the_digest_of_a_cached_adapter_does_not_get_it(pod, sql):
    publish(pod, [Entry(name="search/sql", stable=sql, tenant="search")])
    assert complete(pod, "search", model="search/sql").status_code == 200
    for pin in (sql.pin, Pin(revision=sql.pin.revision)):
        assert admit(pod, "support", SOURCES["support"], pin).refusal.reason == "RevisionLost"
        assert admit(pod, "support", sql.source, pin).refusal.reason == "SourceDenied"


def test_a_tenants_own_revision_is_still_checked_after_its_source_has_gone(pod, folder):
    shutil.copytree(folder / "claims/teams/tickets", copy := folder / "claims/teams/sql/copy")
    source = f"{SOURCES['search']}/copy"
    pin = admit(pod, "search", source).admitted.pin
    publish(pod, [Entry(name="search/copy", stable=Version(source=source, pin=pin), tenant="search")])
    shutil.rmtree(copy)
    assert admit(pod, "search", source, Pin(revision=pin.revision)).admitted.pin == pin
    assert admit(pod, "search", source, pin, allowed=[]).refusal.reason == "SourceDenied"


def test_why_an_adapter_cannot_be_loaded_is_told_to_its_owner_alone(pod):
    lost = Version(source=SOURCES["support"], pin=Pin(revision="blake3:" + "0" * 64))
    entries = [Entry(name="search/lost", stable=lost, tenant="search", shared_with=["support"])]
    publish(pod, entries)
    owner, guest = (complete(pod, name, model="search/lost") for name in ("search", "support"))
    assert (owner.status_code, guest.status_code) == (503, 503)
    assert "pvc://" in owner.text and "pvc://" not in guest.text
    report = publish(pod, entries)
    assert (report.failed, report.failed_by_tenant["search"][lost.pin.revision].reason) == (
        {},
        "SourceDenied",
    )
    assert pod.metric("lorakeet_adapter_unloadable", adapter="search/lost", tenant="search") == 1


def test_a_pod_of_the_first_release_is_sent_no_adapter_that_it_would_serve_openly():
    version = Version(source="s3://bucket/prefix", pin=Pin(revision="r"))
    entries = [Entry(name="own", stable=version), Entry(name="search/sql", stable=version, tenant="search")]
    for full_access, names in (([], ["own"]), (None, [])):
        catalog = Catalog(number=1, adapters=entries, tenancy=Tenancy(full_access=full_access))
        assert [entry["name"] for entry in json.loads(catalog.model_dump_json())["adapters"]] == names
        assert Catalog.decode(catalog.encode()) == catalog


def test_two_servers_share_one_limit(pod, server):
    publish(pod, tenants=[tenant("narrow", limits=Limits(concurrent_requests=2))], peers=[server.url])
    wait_until(lambda: "limits are now counted by" in pod.log + server.log or _introduce(pod, server))
    with endless(pod, "narrow"), endless(server, "narrow"):
        assert [complete(each, "narrow").status_code for each in (pod, server)] == [429, 429]
    wait_until(lambda: complete(pod, "narrow").status_code == 200)


def _introduce(pod, server):
    """As a gateway's probe does. Either may be the older, and only the pod has a list of peers."""
    server.http.get("/admin/occupancy", headers=ADMIN | {"X-Lorakeet-Peer": pod.url})


def test_a_header_picks_the_track_and_a_user_stays_on_one(pod, sql, tickets):
    def track(headers=(), **body):
        answer = complete(pod, "master", headers, model="a", max_tokens=1, **body)
        assert answer.headers["X-Lorakeet-Base-Revision"] == report.model.revision
        versions = {"stable": sql, "canary": tickets}
        assert (
            answer.headers["X-Lorakeet-Revision"] == versions[answer.headers["X-Lorakeet-Track"]].pin.revision
        )
        return answer.headers["X-Lorakeet-Track"]

    report = publish(pod, [Entry(name="a", stable=sql, canary=tickets, canary_percent=0)])
    assert (
        pod.metric("lorakeet_requests_total", adapter="a")
        == 0
        < len([s for s in pod.samples() if s.labels.get("adapter") == "a" and s.labels["track"] == "canary"])
    )
    assert (track(), track({"X-Lorakeet-Track": "Canary"}, user="ann")) == ("stable", "canary")
    assert complete(pod, "master", {"X-Lorakeet-Track": "beta"}, model="a").status_code == 400
    publish(pod, [Entry(name="a", stable=sql, canary=tickets, canary_percent=50)])
    first, again = ([track(user=f"user-{number}") for number in range(10)] for _ in range(2))
    assert first == again and set(first) == {"stable", "canary"}
    assert {track({"X-Lorakeet-Track": "stable"}) for _ in range(8)} == {"stable"}
    publish(pod, [Entry(name="a", stable=sql)])
    assert track({"X-Lorakeet-Track": "canary"}) == "stable"


def test_a_pod_serves_the_entry_for_its_own_base(pod, sql, tickets):
    base = publish(pod).model.revision
    for revision, expected in ((base, tickets), ("another", sql)):
        publish(pod, [Entry(name="b", stable=sql)], by_base={revision: [Entry(name="b", stable=tickets)]})
        assert complete(pod, "master", model="b").headers["X-Lorakeet-Revision"] == expected.pin.revision
