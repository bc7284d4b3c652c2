"""The file of `--tenants`, as people write it."""

import asyncio

import pytest

from lorakeet.api.keys import ApiKeys
from lorakeet.api.tenants.callers import Callers
from lorakeet.api.tenants.file import InvalidTenantsError, TenantsFile, parse
from lorakeet.common.errors import LorakeetError
from lorakeet.common.tenants import Limits, Tenant, key_digest
from tests.support.eventually import eventually

FILE = """\
- name: search
  apiKeys: [SECRET]
  adapters: [sql, ranker]     # a comment
  weight: 3
  limits: {concurrentRequests: 64, tokensPerMinute: 100000}
"""
SEARCH = Tenant(
    name="search",
    key_digests=[key_digest(b"SECRET")],
    adapters=["sql", "ranker"],
    weight=3,
    limits=Limits(concurrent_requests=64, tokens_per_minute=100_000),
)


@pytest.mark.parametrize(
    "saved",
    [
        FILE.encode(),
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.encode("utf-16"),
        f"---\n{FILE}".replace("100000", "100_000").replace("SECRET", '"SECRET\\n"').encode(),
        b'[{"name": "search", "apiKeys": ["SECRET"], "adapters": ["sql", "ranker"], "weight": 3.0,'
        b' "limits": {"concurrentRequests": 64, "tokensPerMinute": 100000}}]',
    ],
    ids=["plain", "windows", "utf-16", "loose", "json"],
)
def test_however_it_is_saved_it_means_the_same(saved):
    assert parse(saved).tenants == [SEARCH]


def test_names_and_keys_that_look_like_other_types_stay_as_typed():
    (tenant,) = parse(b"- {name: 2024, apiKeys: [0123, 1e5], adapters: [no, 1.10]}").tenants
    assert (tenant.name, tenant.adapters) == ("2024", ["no", "1.10"])
    assert tenant.key_digests == [key_digest(b"0123"), key_digest(b"1e5")]


def test_entries_may_share_settings_by_an_anchor():
    text = b"- &a {name: a, apiKeys: [x], weight: 2}\n- &b {<<: *a, name: b, apiKeys: [y]}\n"
    tenants = parse(text + b"- {<<: *b, name: c, apiKeys: [z]}").tenants
    assert [(tenant.name, tenant.weight) for tenant in tenants] == [("a", 2), ("b", 2), ("c", 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must be a list"),
        ("tenants:\n" + FILE, "must be a list"),
        (FILE + "- SECRET", "entry 2: it must be a mapping"),
        (FILE.replace("limits", "limit"), r"entry 1 \(search\): limit: there is no such field"),
        (FILE.replace("tokensPerMinute", "tpm"), "limits.tpm: .* tokensPerMinute"),
        (FILE.replace("[SECRET]", "SECRET"), "apiKeys: it must be a list"),
        (FILE.replace("[SECRET]", '[""]'), "apiKeys.0 is empty"),
        (FILE.replace("weight: 3", "weight: 0"), r"\(search\): weight"),
        (FILE.replace("weight: 3", "weight: nan"), r"\(search\): weight"),
        (FILE.replace("64", "-1"), "limits.concurrentRequests"),
        (FILE.replace("64", "true"), "limits.concurrentRequests"),
        (FILE.replace("name: search", "name: a/b"), "entry 1: name"),
        (FILE + FILE.replace("SECRET", "other"), r"entry 2 \(search\) has the name of an earlier"),
        (FILE + FILE.replace("search", "ads"), r"entry 2 \(ads\): apiKeys.0 is also .* entry 1 \(search\)"),
        (FILE.replace("SECRET", "master"), "is also a key of --api-key"),
        (FILE + "  name: ads\n", "line 6 repeats a field"),
        (FILE.replace("[sql, ranker]", "[*]"), r'line 3 .* Write "\*" in quotes'),
        (FILE.replace("[SECRET]", "[SECRET"), "line 3 is not valid YAML"),
        (FILE.replace("[SECRET]", "[!SECRET x]"), "line 2 is not valid YAML"),
        (FILE.replace("[SECRET]", "[!!int SECRET]"), "not plain YAML"),
        (f"{FILE}---\n{FILE}", "second document"),
        (FILE.replace("  weight", "\tweight"), "Line 4 has a tab"),
        (FILE.replace("name: ", "name:\xa0"), "Line 1 has a tab or a no-break space"),
        ("[" * 100, "nested"),
        ("[" * 100_000, "nest"),
        ("#" * (5 << 20), "larger than 4 MiB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_refused_by_its_entry_and_no_key_is_quoted(text, message):
    with pytest.raises(InvalidTenantsError, match=message) as refusal:
        parse(text.encode(), {key_digest(b"master")})
    assert "SECRET" not in str(refusal.value)


def test_a_server_does_not_start_without_a_valid_file(tmp_path):
    with pytest.raises(LorakeetError, match=r"--tenants: .*cannot be read"):
        TenantsFile(tmp_path / "absent", Callers(ApiKeys([], None)))


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_last_good_file_stays_in_force_and_an_empty_list_opens_nothing(tmp_path, anyio_backend):
    path, callers, key = tmp_path / "tenants.yaml", Callers(ApiKeys([], None)), [key_digest(b"SECRET")]
    path.write_text(FILE)
    file = TenantsFile(path, callers)
    following = asyncio.create_task(file.follow(0.005))
    for damage in (lambda: path.write_text("- name: ["), lambda: path.write_text(""), path.unlink):
        damage()
        await eventually(lambda: not file.valid)
        assert (callers.identify(key).tenant, callers.identify([])) == ("search", None)
        path.write_text(FILE)
        await eventually(lambda: file.valid)
    path.write_text("[]")
    await eventually(lambda: callers.identify(key) is None)
    assert callers.identify([]) is None
    following.cancel()
