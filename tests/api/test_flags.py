import argparse
import subprocess
import sys

import pytest

from lorakeet.cli import build_parser
from lorakeet.commands.flags import server_url
from lorakeet.common import sources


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
        ("-q fp8", "quantization", "fp8"),
        ("--quantization None", "quantization", None),
        ("--kv-cache-dtype fp8_e4m3", "kv_cache_dtype", "fp8"),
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
        ("--kv-cache-dtype fp8_e5m2", None, "--kv-cache-dtype"),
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


def test_vllms_flags_pass_at_values_that_ask_for_nothing(capsys):
    line = "m -pp 1 -dp 1 --cpu-offload-gb 0 --tokenizer-mode auto --task generate --max-model-len"
    assert parse(f"{line} auto").max_model_len is parse(f"{line} -1").max_model_len is None
    with pytest.raises(SystemExit, match="2"):
        parse("m -pp 2")
    assert "only 1 is supported, not '2': use --tensor-parallel-size" in capsys.readouterr().err


CONFIG = """\
model: org/model  # a comment
max_model_len: 8K
port: 9000
seed:
api-key: 0123
served-model-name: [no, two words]
enforce-eager: yes
no-enable-prefix-caching: true
hf-overrides: {rope_scaling: {rope_type: yarn, factor: 4.0}}
lora-modules:
  - a=/my folder
  - {name: b, path: org/b}
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file_ranks_between_the_command_line_and_variables(tmp_path, monkeypatch, encoding, newline):
    (file := tmp_path / "serve.yaml").write_text(CONFIG, encoding, newline=newline)
    monkeypatch.setenv("LORAKEET_MAX_MODEL_LEN", "5")
    args = parse(f"--port 1 --config {file}")
    assert (args.model, args.max_model_len, args.port, args.seed) == ("org/model", 8192, 1, None)
    assert (args.api_key, args.served_model_name) == (["0123"], ["no", "two words"])
    assert (args.enforce_eager, args.enable_prefix_caching) == (True, False)
    assert args.hf_overrides == {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}
    assert args.lora_modules == [("a", "/my folder"), ("b", "org/b")]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("max-model-length: 1", "max-model-length: this is not a flag"),
        ("port: 1\nport: 2", "line 2 gives --port a second time"),
        ("port: [1, 2]", "port: give one value"),
        ("enforce-eager: [true]", "give one value"),
        ("dtype: int8", "dtype: choose from"),
        ("port:8000", "one flag a line"),
        ("a: 1\n\tb: 2", "line 2"),
    ],
)
def test_a_bad_config_file_is_refused_with_its_entry(tmp_path, capsys, text, reason):
    (file := tmp_path / "serve.yaml").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        parse(f"m --config={file}")
    assert reason in capsys.readouterr().err


def test_a_revision_joins_a_hub_source_and_no_other(tmp_path):
    assert sources.parse(sources.at_revision("hf://o/r/sub", "a/b")) == sources.Hub("o/r", "a/b", "sub")
    assert sources.at_revision("o/r@v1", "v1") == "hf://o/r@v1"
    for source in "o/r@v2", str(tmp_path), "s3://bucket/model":
        with pytest.raises(sources.InvalidSourceError, match="--revision"):
            sources.at_revision(source, "v1")
