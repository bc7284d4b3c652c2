import argparse
import subprocess
import sys

import pytest

from lorakeet.cli import build_parser
from lorakeet.commands.flags import server_url


def parse(line):
    return build_parser().parse_args(["serve", *line.split()])


def test_help_and_version_import_nothing_slow():
    program = "import sys, lorakeet.cli as cli; cli.build_parser().format_help(); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", program], check=True, capture_output=True, text=True
    ).stdout
    assert not {"torch", "transformers", "numpy", "fastapi", "aiohttp", "pydantic"} & set(modules.split())


@pytest.mark.parametrize("command", ["serve", "bench", "profile"])
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        build_parser().parse_args([command, "--help"])
    assert "LORAKEET_" in capsys.readouterr().out


def test_variables_stand_in_for_flags(monkeypatch):
    variables = {
        "MODEL": "org/model",
        "TENSOR_PARALLEL_SIZE": "2",
        "ENFORCE_EAGER": "True",
        "ENABLE_PREFIX_CACHING": "0",
        "LORA_MODULES": "a=x 'b=my folder'",
        "API_KEY": "it's\\secret\n",
        "ADAPTER_DISK": "1.5Gi",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"LORAKEET_{name}", value)
    args = parse("")
    assert (args.model, args.tensor_parallel_size, args.adapter_disk) == ("org/model", 2, 3 << 29)
    assert (args.enforce_eager, args.enable_prefix_caching) == (True, False)
    assert (args.lora_modules, args.api_key) == ([("a", "x"), ("b", "my folder")], ["it's\\secret"])

    args = parse("-tp 4 --lora_modules c=y=z --enable-prefix-caching")
    assert (args.tensor_parallel_size, args.lora_modules, args.enable_prefix_caching) == (
        4,
        [("c", "y=z")],
        True,
    )


def test_a_service_named_lorakeet_does_not_set_the_port(monkeypatch):
    monkeypatch.setenv("LORAKEET_PORT", "tcp://127.0.0.1:80")
    assert parse("m").port == 8000


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--dtype half", "dtype", "float16"),
        ("--max-model-len 8k", "max_model_len", 8000),
        ("--max_model_len=1.5K", "max_model_len", 1536),
        ("--adapter-disk 500M", "adapter_disk", 500_000_000),
        ("--adapter-disk 2GiB", "adapter_disk", 2 << 30),
        ("--adapter-disk 1234", "adapter_disk", 1234),
        ("--served-model-name a_b --served-model-name c", "served_model_name", ["a_b", "c"]),
        ("", "max_body_size", 8 << 20),
    ],
)
def test_values_are_read_as_people_write_them(line, name, value):
    assert getattr(parse(f"m {line}"), name) == value


@pytest.mark.parametrize(
    ("line", "variable", "reason"),
    [
        ("--lora-modules x", None, "NAME=SOURCE"),
        ("--adapter-disk lots", None, "such as 8Gi"),
        ("--gpu-memory-utilization 90", None, "between 0.01 and 1"),
        ("--gpu-memory-utilization nan", None, "between"),
        ("--api-key=", None, "empty"),
        ("--quantization awq", None, "--quantization"),
        ("", "DEVICE", "LORAKEET_DEVICE: choose from"),
        ("", "ENFORCE_EAGER", "true or false"),
        ("", "PORT", "LORAKEET_PORT"),
    ],
)
def test_a_bad_value_is_named(line, variable, reason, monkeypatch, capsys):
    if variable:
        monkeypatch.setenv(f"LORAKEET_{variable}", "maybe")
    with pytest.raises(SystemExit, match="2"):
        parse(f"m {line}")
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize("end", ["", "/", "/v1", "/v1/", "/v1/completions", "/v1/chat/completions"])
def test_a_url_may_be_copied_from_any_client(end):
    assert server_url(f"localhost:8000{end}") == "http://localhost:8000"
    assert server_url(f"https://[::1]/team{end}") == "https://[::1]/team"


@pytest.mark.parametrize("text", ["", "localhost:80OO", "ftp://localhost", "http://[::1", ":8000"])
def test_what_is_no_url_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="write a URL"):
        server_url(text)
