import subprocess
import sys
from pathlib import Path

from lorakeet_operator.settings import Settings

REQUIRED = {
    "LORAKEET_SERVER_IMAGE_CUDA": "cuda",
    "LORAKEET_SERVER_IMAGE_CPU": "cpu",
    "LORAKEET_OPERATOR_IMAGE": "operator",
    "LORAKEET_OPERATOR_NAMESPACE": "system",
}


def run(environment):
    command = [Path(sys.executable).with_name("lorakeet-operator"), "run"]
    done = subprocess.run(
        command, env=environment | {"KUBECONFIG": "/no/such/file"}, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


def test_a_missing_variable_is_named():
    assert "LORAKEET_SERVER_IMAGE_CUDA: Field required" in run({})


def test_no_way_to_a_cluster_is_said_in_one_line():
    assert "no usable kubeconfig" in run(REQUIRED)


def test_lists_may_have_spaces_and_empty_variables_are_unset():
    settings = Settings.read(REQUIRED | {"LORAKEET_NAMESPACES": "a, b,", "LORAKEET_IMAGE_PULL_POLICY": ""})
    assert (settings.namespaces, settings.image_pull_policy) == (["a", "b"], "IfNotPresent")
