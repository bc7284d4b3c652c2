"""From adapters and what pods said of them to the catalog, and to each adapter's status."""

import base64
import gzip
import itertools
import json
import random

import pytest

from lorakeet.common.catalog import Admitted, Catalog, Refusal
from lorakeet_operator.plan import catalog as catalogs
from lorakeet_operator.plan.access import Access, read_credentials
from lorakeet_operator.plan.adapter_status import StatusContext, adapter_status, assess_readiness
from lorakeet_operator.plan.conditions import Cause, is_condition_true
from lorakeet_operator.plan.events import adapter_events
from lorakeet_operator.plan.propagation import PropagationTracker
from lorakeet_operator.plan.revisions import CheckResults, select_revisions
from lorakeet_operator.render import secrets
from lorakeet_operator.resources.adapter import AdapterStatus
from tests.operator.objects import BASE, adapter, checked, deployment, server

ACCESS = Access("base", (), {"bucket": {"AWS_SECRET_ACCESS_KEY": "hush"}, "unused": {"HF_TOKEN": "x"}})
EMPTY = Catalog(number=0)


def admitted(name, revision="r1", access=ACCESS, **spec):
    one = adapter(name, **spec)
    return select_revisions(
        one,
        CheckResults(checked(one.spec.source, revision, secret_name=one.secret_name), None),
        access,
        BASE,
    )


def status(revisions, catalog, servers, tracker=None):
    tracker = tracker or PropagationTracker(0, [], [])
    tracker.observe(catalog.number, catalog.adapters, servers)
    entries = {entry.name: entry for entry in catalog.adapters}
    status_context = StatusContext(
        None, None, servers, catalogs.pods_by_revision(servers), entries, tracker.propagations
    )
    readiness = assess_readiness(revisions, status_context)
    return adapter_status(revisions, readiness, 0), readiness.cause


def test_a_catalog_gets_a_new_number_only_when_it_must():
    adapters = [admitted("a")]
    first = catalogs.next_catalog(EMPTY, adapters, [server("pod")], 0)
    assert catalogs.next_catalog(first, adapters, [server("pod")], 100) is first
    ahead = server("pod", catalog_number=first.number + 50)
    assert catalogs.next_catalog(first, adapters, [ahead], 0).number == first.number + 51


def test_the_pod_that_checked_an_adapter_keeps_it_before_it_has_reported_so():
    servers = [server(name) for name in "xyz"]
    (entry,) = catalogs.next_catalog(EMPTY, [admitted("a")], servers, 0, checked_by={"r1": "y"}).adapters
    assert entry.warm_on == ["y"]


def test_each_entry_names_its_own_credentials_alone():
    adapters = [admitted("private", secretRef={"name": "bucket"}), admitted("public")]
    catalog = catalogs.next_catalog(EMPTY, adapters, [], 0)
    assert [entry.stable.secret for entry in catalog.adapters] == ["bucket", None]
    assert list(catalog.secrets) == ["bucket"]


def test_a_deleted_secret_leaves_the_catalog_and_its_adapter_serves_on():
    access = Access("base", (), {"bucket": read_credentials("bucket", None)})
    revisions = admitted("a", access=access, secretRef={"name": "bucket"})
    catalog = catalogs.next_catalog(EMPTY, [revisions], [], 0)
    assert (len(catalog.adapters), catalog.secrets) == (1, {})
    report, cause = status(revisions, catalog, [])
    assert (cause.reason, is_condition_true(report.conditions, "Serving")) == ("SecretNotFound", True)


def test_the_youngest_adapters_are_left_out_of_a_full_catalog():
    noise = random.Random(0)
    adapters = [admitted(f"a{index}", noise.randbytes(2000).hex()) for index in range(600)]
    catalog = catalogs.next_catalog(EMPTY, adapters, [], 0)
    count = len(catalog.adapters)
    assert {entry.name for entry in catalog.adapters} == {f"a{index}" for index in range(count)}
    assert 0.95 * catalogs.MAX_BYTES < len(catalog.encode()) < 1024 * 1024
    assert status(adapters[count], catalog, [])[1].reason == "CatalogFull"
    assert catalogs.next_catalog(catalog, adapters, [], 0) is catalog


def test_ready_waits_for_the_slowest_ready_pod():
    revisions, tracker = admitted("a"), PropagationTracker(0, [], [])
    catalog = catalogs.next_catalog(EMPTY, [revisions], [], 1)
    told, behind = server("told", catalog_number=catalog.number), server("behind")
    assert status(revisions, catalog, [told, behind], tracker)[1].reason == "Publishing"
    assert status(revisions, catalog, [told, server("behind", ready=False)], tracker)[1].reason == "Served"


def test_a_pod_that_cannot_load_an_adapter_is_named():
    revisions = admitted("a", secretRef={"name": "bucket"})
    catalog = catalogs.next_catalog(EMPTY, [revisions], [], 0)
    failing = server(
        "pod-7", failed={"r1": Refusal(reason="SourceDenied", message="the key hush has expired")}
    )
    report, cause = status(revisions, catalog, [failing])
    assert cause == Cause(
        "SourceDenied", "Pod pod-7 cannot load it: the key <AWS_SECRET_ACCESS_KEY> has expired"
    )
    assert not is_condition_true(report.conditions, "Serving")


def test_a_status_stays_small_with_hundreds_of_pods():
    revisions = admitted("a", warmReplicas=300)
    servers = [server(f"pod-{index}", held={"r1": "device"}) for index in range(300)]
    report, _ = status(revisions, catalogs.next_catalog(EMPTY, [revisions], servers, 0), servers)
    assert report.warm_replicas == 300
    assert len(json.dumps(report.dump())) < 1400


def test_a_bad_canary_leaves_the_stable_revision_serving():
    one = adapter("a", canary={"source": "s3://bucket/next", "percent": 10})
    stable = checked(one.spec.source, "r1")
    (check,) = select_revisions(one, CheckResults(stable, None), ACCESS, BASE).checks
    refused = CheckResults(stable, None, refusals={check: Cause("InvalidAdapter", "NaN.")})
    revisions = select_revisions(one, refused, ACCESS, BASE)
    assert (revisions.served, revisions.problem.message) == ([stable], "Canary: NaN.")


def secret(**data):
    encoded = {key: base64.b64encode(value).decode() for key, value in data.items()}
    return {"metadata": {"labels": {"lorakeet.dev/secret": "credentials"}}, "data": encoded}


def test_a_credential_saved_by_an_editor_reads_as_a_clean_one():
    assert read_credentials("s", secret(HF_TOKEN=b"\xef\xbb\xbfhf_x\r\n", other=b"\xff")) == {
        "HF_TOKEN": "hf_x"
    }


@pytest.mark.parametrize(
    ("data", "words"), [({"token": b"x"}, "HF_TOKEN"), ({"HF_TOKEN": b"x" * 20_000}, "16384")]
)
def test_a_secret_that_opens_nothing_says_why(data, words):
    assert words in read_credentials("s", secret(**data)).message


def test_a_stored_catalog_reads_back_and_a_mangled_one_reads_as_empty():
    stored = secrets.StoredCatalog(Catalog(number=7), {"model-x": server("pod").report.model})
    assert secrets.read_catalog_secret(secrets.catalog_secret(deployment(), stored)) == stored
    for mangled in (b"", b"text", stored.catalog.encode()[:-5]):
        assert secrets.read_catalog_secret(secret(catalog=mangled)) == secrets.StoredCatalog()


def test_the_first_stored_format_stays_readable_whatever_a_later_release_adds():
    text = b"""{"number": 7, "secrets": {"s": {"HF_TOKEN": "x"}}, "peers": ["http://10.0.0.1:8000"],
        "later": 1, "adapters": [{"name": "a", "canary_percent": 5, "warm_on": ["pod"],
            "stable": {"source": "hf://o/a", "pin": {"revision": "r1", "locator": "l"}, "secret": "s"},
            "canary": {"source": "hf://o/b", "pin": {"revision": "r2"}}}]}"""
    stored = secrets.read_catalog_secret(secret(catalog=gzip.compress(text), base=b'{"revision": "m"}'))
    assert stored.catalog.model_dump(exclude_defaults=True) | {"later": 1} == json.loads(text)
    assert stored.pins["base"].revision == "m"


def test_a_warning_is_an_event_once_even_when_its_canary_is_promoted():
    odd = checked("s3://bucket/next", "r2", warnings=["B is zero."])
    plain = AdapterStatus(stable=checked("s3://bucket/a", "r1"))
    statuses = [plain, plain.model_copy(update={"canary": odd}), AdapterStatus(stable=odd)]
    waiting = Cause("Publishing", "", fault=False)
    events = [adapter_events(before, after, waiting) for before, after in itertools.pairwise(statuses)]
    assert events == [[Cause("AdapterWarning", "Revision r2: B is zero.")], []]


def test_a_pod_that_predates_warnings_gives_a_status_without_the_field():
    answer = '{"pin": {"revision": "r1"}, "rank": 8, "size_bytes": 1, "load_seconds": 0.1}'
    (check,) = select_revisions(adapter("a"), CheckResults(None, None), ACCESS, BASE).checks
    assert "warnings" not in check.passed(Admitted.model_validate_json(answer)).dump()
