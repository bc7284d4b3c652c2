"""What `make cluster-up`, `make cluster-down` and `make programs` run."""

import json
import os
import re
import shutil
import subprocess
import sys

import httpx
import pytest

from tools.programs import ROOT, output


def test_the_cluster_stays_up_with_the_chart_alone_until_it_is_taken_down(tmp_path):
    folder = tmp_path / "my cluster"

    def run(action):
        return output([sys.executable, "-m", "tools.local_cluster", action, "--folder", folder], cwd=ROOT)

    def shell(command):
        return output(["sh", "-c", f"{export}; {command}"], env={"PATH": os.defpath, "HOME": str(tmp_path)})

    try:
        said = run("up")
        export, prometheus = re.search("export .*", said)[0], re.search(r"http://\S+", said)[0]
        assert "already up" in run("up")
        assert [release["status"] for release in json.loads(shell("helm list -A -o json"))] == ["deployed"]
        assert shell("kubectl get inferencedeployments,loraadapters -A") == ""
        assert httpx.get(f"{prometheus}/-/ready").is_success
    finally:
        run("down")
    with pytest.raises(httpx.ConnectError):
        httpx.get(prometheus)
    assert not (folder / "pods").exists()
    assert "is down" in run("down")


def test_with_no_installer_one_line_says_how_to_get_one(tmp_path):
    (tmp_path / "tools").mkdir()
    script = shutil.copy(ROOT / "tools/programs.py", tmp_path / "tools")
    done = subprocess.run([sys.executable, script], env={"PATH": ""}, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r".* needs micromamba, mamba or conda on PATH: see https://\S+\n", done.stderr)


@pytest.mark.parametrize("target", ["demo", "test", "install", "cluster-up"])
def test_with_an_old_python_one_line_says_which_is_needed(target, tmp_path):
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 9)")
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path)}
    command = ["make", target, f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode
    assert done.stderr.startswith("Python 3.11 or later is needed")
