"""The package works where the checkout is not."""

import shutil
import sys
import sysconfig
import venv

import pytest

from tests.support import server
from tests.support.tiny import byte_tokenizer, reference_logprobs
from tools.programs import ROOT, output

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def wheel(folder):
    """Built from a copy, since setuptools leaves a build/ folder whose stale files reach later wheels."""
    for name in ("server", "operator"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    output([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, folder])
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_serves_an_adapter(source, tmp_path, monkeypatch, tiny_model, tiny_adapters):
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    # Borrows the dependencies. Python reads no .pth file in a borrowed folder, so the checkout stays unseen.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    output([python, *PIP[1:], "install", *OFFLINE, "--ignore-installed", source(tmp_path / "source")])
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
