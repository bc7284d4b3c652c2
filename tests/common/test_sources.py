from pathlib import Path

import pytest

from lorakeet.common import sources
from lorakeet.common.sources import Bucket, Claim, Folder, Hub, InvalidSourceError, parse, parse_argument


@pytest.mark.parametrize(
    ("uri", "source"),
    [
        ("hf://acme/pirate", Hub("acme/pirate")),
        ("hf://acme/pirate/", Hub("acme/pirate")),
        ("hf://acme/pirate@v1.2/runs/7", Hub("acme/pirate", "v1.2", "runs/7")),
        ("hf://acme/pirate@refs/pr/3/runs", Hub("acme/pirate", "refs/pr/3", "runs")),
        ("hf://acme/pirate@feature%2Fx", Hub("acme/pirate", "feature/x")),
        ("s3://bucket", Bucket("s3", "bucket")),
        ("gs://a.b_c//run 1/./é/", Bucket("gs", "a.b_c", "run 1/é")),
        ("pvc://adapters//etc", Claim("adapters", "etc")),
    ],
)
def test_a_uri_is_read(uri, source):
    assert parse(uri) == parse_argument(f" {uri}\r\n") == source


@pytest.mark.parametrize(
    "uri",
    [
        "",
        "acme/pirate",
        "/etc",
        "hf://acme",
        "hf://a/b@",
        "s3://",
        "pvc://../x",
        "pvc://a/../b",
        "s3://a/b\n",
        "s3://a/" + "b" * 1024,
    ],
)
def test_a_resource_may_name_nothing_else(uri):
    with pytest.raises(InvalidSourceError):
        parse(uri)


def test_a_mistaken_url_is_not_repeated():
    with pytest.raises(InvalidSourceError, match="Write hf://") as error:
        parse_argument("https://user:password@example.com/adapter")
    assert "password" not in str(error.value)


def test_a_folder_that_exists_wins_over_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse_argument("acme/pirate") == Hub("acme/pirate")
    assert parse_argument("./acme/pirate") == Folder(tmp_path / "acme/pirate")
    (tmp_path / "acme/pirate").mkdir(parents=True)
    assert parse_argument("acme/pirate") == Folder(tmp_path / "acme/pirate")
    assert parse_argument("~/pirate") == Folder(Path.home() / "pirate")


@pytest.mark.parametrize(
    ("text", "repository", "joined"),
    [
        ("acme/run@v2", "acme/run", "hf://acme/run@v2/x"),
        ("hf://acme/run/out/", "acme/run", "hf://acme/run/out/x"),
        ("s3://bucket", "", "s3://bucket/x"),
        ("./acme/run/", "", "./acme/run/x"),
    ],
)
def test_a_source_gives_its_hub_repository_and_its_subfolders(text, repository, joined):
    assert (sources.hub_repository(text), sources.join(text, "x")) == (repository, joined)


DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("uri", "source"),
    [
        ("oci://r.example.com/a/sql:v3", sources.Image("r.example.com", "a/sql", "v3")),
        ("oci://Localhost:5000/sql/", sources.Image("localhost:5000", "sql")),
        (f"oci://[::1]:5000/a/sql@{DIGEST}", sources.Image("[::1]:5000", "a/sql", DIGEST)),
        (f"oci://r.io/sql:v3@{DIGEST}/run/7/", sources.Image("r.io", "sql", DIGEST, "run/7")),
        ("az://adapters/sql/v1", Bucket("az", "adapters", "sql/v1")),
    ],
)
def test_registries_and_azure_containers_are_sources(uri, source):
    assert parse(uri) == source


@pytest.mark.parametrize(
    "uri",
    ["oci://r.io", "oci://r.io/SQL:v1", "oci://u:p@r.io/a", "oci://r.io/a@sha256:12", "oci://r.io/a/../b:v1"],
)
def test_a_malformed_image_reference_is_refused(uri):
    with pytest.raises(InvalidSourceError):
        parse(uri)


@pytest.mark.parametrize(
    ("prefix", "inside", "outside"),
    [
        ("s3://b/search", "s3://b/search/sql", "s3://b/search-old/sql"),
        ("s3://b/search/", "s3://b//./search", "gs://b/search/sql"),
        ("s3://b", "s3://b/x", "s3://b2/x"),
        ("s3://b/search/", "s3://b/search/100%/v1..2", "s3://b/search/%2e%2e/support"),
        ("az://c/search/", "az://c/search/x", "az://c/search/..\\support"),
        ("pvc://c/a/b", "pvc://c/a/b", "pvc://c/a"),
        ("hf://acme/", "hf://acme/sql@v2/x", "hf://acme2/sql"),
        ("hf://acme/sql", "hf://acme/sql@a%2Fb", "hf://acme/sql@..%2F..%2Fother"),
        ("oci://R.io", "oci://r.io/a/b:v1", "oci://r.io:5000/a/b:v1"),
        ("oci://r.io/team/search/", "oci://r.io/team/search/sql:v1", "oci://r.io/team:v1/search"),
    ],
)
def test_a_prefix_covers_whole_segments_below_it(prefix, inside, outside):
    assert sources.covers([prefix], inside)
    assert not sources.covers([prefix], outside)
    assert not sources.covers([], inside)


@pytest.mark.parametrize("prefix", ["", "s3://", "s3://b/a/*", "s3://b/..", "hf://a/b@v1", "oci://r.io/a:v1"])
def test_what_is_no_prefix_is_refused(prefix):
    with pytest.raises(InvalidSourceError):
        sources.prefix_segments(prefix)
