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
