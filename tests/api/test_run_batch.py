"""`lorakeet run-batch`, as a process, and its reading of lines."""

import io
import json
import os
import subprocess

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from lorakeet.commands.run_batch import lines
from lorakeet.common.errors import LorakeetError
from tests.support import tiny
from tests.support.server import LORAKEET


def line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}).encode()


def run_batch(*flags):
    command = [LORAKEET, "run-batch", *map(str, flags), "--device=cpu", "--threads=1"]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"VLLM_API_KEY": "other"})


def test_every_line_gets_its_result_in_order_and_a_bad_one_stops_nothing(model, adapters, tmp_path):
    names = [*adapters, "base"] * 4
    good = [
        line(
            f"good-{index}",
            model=name,
            prompt=[5, 6 + index],
            max_tokens=20 - index,
            temperature=0,
            logprobs=0,
        )
        for index, name in enumerate(names)
    ]
    chat = line(
        "chat",
        "/v1/chat/completions",
        model="small",
        messages=[{"role": "user", "content": "é"}],
        max_tokens=2,
    )
    bad = [b"{not json", line("absent", model="absent", prompt="a"), line("long", prompt="a" * 5000)]
    requests, results = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    requests.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([*good[:2], b"", *bad, chat, *good[2:]]))
    modules = [f"{name}={folder}" for name, folder in adapters.items()]
    flags = ["--served-model-name=base", "--max-num-seqs=2", "--max-body-size=4k", f"--cache-dir={tmp_path}"]
    done = run_batch(model, "-i", requests, "-o", results, *flags, "--lora-modules", *modules)
    assert done.returncode == 0, done.stderr
    assert "Wrote 16 results" in done.stderr and "3 are errors" in done.stderr
    found = [json.loads(text) for text in results.read_text().splitlines()]
    not_json, absent, long, chatted = (found.pop(2) for _ in range(4))
    assert not_json["response"] is None and not_json["error"]["message"].startswith("line 4: ")
    assert (absent["custom_id"], absent["response"]["status_code"]) == ("absent", 404)
    assert absent["error"]["code"] == "model_not_found"
    assert "line 6 is longer than --max-body-size" in long["error"]["message"]
    assert ChatCompletion.model_validate(chatted["response"]["body"]).model == "small"
    for index, (name, result) in enumerate(zip(names, found, strict=True)):
        assert (result["custom_id"], result["error"]) == (f"good-{index}", None)
        first = Completion.model_validate(result["response"]["body"]).choices[0].logprobs.token_logprobs[0]
        wanted = tiny.reference_logprobs(model, adapters.get(name), [5, 6 + index])[-1].max()
        assert first == pytest.approx(wanted.item(), abs=1e-3)


def test_results_never_overwrite_the_requests(tmp_path):
    (requests := tmp_path / "requests.jsonl").write_bytes(line("a"))
    (link := tmp_path / "link").symlink_to(requests)
    done = run_batch("unread", "-i", requests, "-o", link)
    assert (done.returncode, requests.read_bytes()) == (1, line("a"))
    assert "would overwrite" in done.stderr


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (line("a").decode().encode("utf-16"), "UTF-16"),
        (b"[" + line("a") + b"]", "JSON array"),
        (json.dumps(json.loads(line("a")), indent=2).encode(), "several lines"),
    ],
)
def test_a_file_of_another_form_is_refused_with_the_cause(tmp_path, data, cause):
    (requests := tmp_path / "requests.jsonl").write_bytes(data)
    with pytest.raises(LorakeetError, match=cause):
        lines.open_requests(requests)


@pytest.mark.parametrize(
    ("data", "custom_id", "cause"),
    [
        (line("a", stream=True), "a", "cannot be streamed"),
        (line(7, "/v1/load_lora_adapter"), 7, "url one of"),
        (b'{"custom_id": "a", "url": "/classify", "body": "text"}', "a", "must be a JSON object"),
        (b'{"url": "/classify", "body": {}}', None, "custom_id"),
        (b'{"custom_id": "caf\xe9"}', None, "UTF-8"),
        (b"[" * 100_000, None, "line 1"),
    ],
    ids=range(6),
)
def test_a_bad_line_keeps_its_id_and_names_the_cause(data, custom_id, cause):
    ((number, text),) = lines.read_lines(io.BufferedReader(io.BytesIO(data)), 1 << 20)
    bad = lines.parse_line(number, text)
    assert bad.custom_id == custom_id and cause in bad.message
