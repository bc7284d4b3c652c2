"""What is declared matches what the code uses."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.local_cluster.cluster import CHART
from tools.programs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def requirements(lines):
    parsed = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {canonicalize_name(each.name): each.specifier for each in parsed}


def listed_in(name):
    return requirements((ROOT / name).read_text().splitlines())


def distributions_imported_by(package):
    graph = grimp.build_graph("lorakeet", "lorakeet_operator", include_external_packages=True, cache_dir=None)
    outside = {module.split(".")[0] for module in graph.find_upstream_modules(package, as_package=True)}
    outside -= {"lorakeet", "lorakeet_operator", *sys.stdlib_module_names}
    providers = packages_distributions()
    # Several distributions share this namespace, and the SDK brings the others.
    providers["opentelemetry"] = ["opentelemetry-sdk"]
    return {canonicalize_name(providers[module][0]) for module in outside}


def test_the_operators_image_installs_all_that_the_operator_imports():
    listed = listed_in("operator/requirements.txt").keys()
    assert (
        distributions_imported_by("lorakeet_operator")
        <= listed
        <= requirements(PROJECT["dependencies"]).keys()
    )


def test_all_that_the_server_imports_is_declared():
    assert distributions_imported_by("lorakeet") <= requirements(PROJECT["dependencies"]).keys()


def test_the_lock_pins_every_requirement_within_its_range():
    pins = {name: next(iter(specifier)).version for name, specifier in listed_in("constraints.txt").items()}
    for lines in (PROJECT["dependencies"], PROJECT["optional-dependencies"]["dev"]):
        unmet = [
            name
            for name, wanted in requirements(lines).items()
            if name not in pins or pins[name] not in wanted
        ]
        assert unmet == ["triton"], "run `make lock`; only Triton is left to torch"


def test_the_chart_has_the_packages_version():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == PROJECT["version"]


@pytest.mark.parametrize("command", ["lorakeet", "lorakeet-operator"])
@pytest.mark.parametrize(("flag", "expected"), [("--help", "usage"), ("--version", PROJECT["version"])])
def test_help_and_version_import_nothing_slow(command, flag, expected):
    done = subprocess.run(
        [Path(sys.executable).with_name(command), flag],
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert expected in done.stdout
    assert "argparse" in imported
    assert imported & {"torch", "transformers", "fastapi", "kopf", "kubernetes"} == set()
