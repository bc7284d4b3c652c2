"""The package works where the checkout is not."""

import shutil
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.support import server
from tests.support.tiny import byte_tokenizer, reference_logprobs
from tools.programs import ROOT, output

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, since setuptools leaves a build/ folder whose stale files reach later wheels."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("server", "operator"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    output([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, folder])
    return next(folder.glob("*.whl"))


@pytest.fixture
def git_url():
    return f"git+{ROOT.as_uri()}"


def test_the_wheel_holds_every_file_of_both_packages(wheel):
    tracked = output(["git", "ls-files", "server/lorakeet", "operator/lorakeet_operator"], cwd=ROOT).split()
    wanted = {path.split("/", 1)[1] for path in tracked if (ROOT / path).exists()}
    with zipfile.ZipFile(wheel) as archive:
        assert wanted - set(archive.namelist()) == set()


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_an_installed_copy_serves_an_adapter(
    source, request, tmp_path, monkeypatch, tiny_model, tiny_adapters
):
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    # Borrows the dependencies. Python reads no .pth file in a borrowed folder, so the checkout stays unseen.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    output([python, *PIP[1:], "install", *OFFLINE, "--ignore-installed", request.getfixturevalue(source)])
    monkeypatch.chdir(tmp_path)
    assert output([python, "-c", "import lorakeet; print(lorakeet.__file__)"]).startswith(str(environment))
    assert "gateway" in output([environment / "bin/lorakeet-operator", "--help"])

    monkeypatch.setattr(server, "LORAKEET", str(environment / "bin/lorakeet"))
    adapter, prompt = tiny_adapters["large"], byte_tokenizer().encode("Hello")
    with server.Server(tiny_model, "--lora-modules", f"tuned={adapter}", folder=tmp_path) as running:
        answer = running.openai.completions.create(
            model="tuned", prompt=prompt, max_tokens=1, temperature=0, logprobs=0
        )
    expected = reference_logprobs(tiny_model, adapter, prompt)[-1].max().item()
    assert answer.choices[0].logprobs.token_logprobs == [pytest.approx(expected, abs=1e-3)]
