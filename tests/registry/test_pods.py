"""Real servers, driven as the operator, a gateway and their peers drive them."""

import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event

import pytest
from safetensors.torch import load_file, save_file

from lorakeet.common.catalog import Admission, Catalog, Entry, Report, Version
from lorakeet.common.routing import Occupancy
from tests.support import tiny
from tests.support.files import write
from tests.support.server import Server, wait_until

ADMIN = {"Authorization": "Bearer the-admin-token"}
PROMPT = [5, 40, 77, 130, 9]


class Pod(Server):
    def __init__(self, model, root, name):
        self._catalog, self._number = root / f"{name}.catalog", 0
        flags = {
            "catalog": self._catalog,
            "admin-token-file": root / "token",
            "claims-dir": root,
            "pod-name": name,
        }
        super().__init__(model, *(f"--{flag}={value}" for flag, value in flags.items()), folder=root / name)

    def admit(self, source, **candidate):
        answer = self.http.post("/admin/admit", json={"source": source, **candidate}, headers=ADMIN)
        return Admission.model_validate(answer.raise_for_status().json())

    def version(self, source):
        return Version(source=source, pin=self.admit(source).admitted.pin)

    def mount(self, *entries, peers=()):
        self._catalog.write_bytes(Catalog(number=0, adapters=entries, peers=peers).encode())

    def put(self, *entries, **catalog):
        self._number += 1
        body = Catalog(number=self._number, adapters=entries, **catalog).model_dump()
        return Report.model_validate(self.http.put("/admin/catalog", json=body, headers=ADMIN).json())

    def report(self):
        return Report.model_validate(self.http.get("/admin/report", headers=ADMIN).json())

    def ask(self, model):
        body = {"model": model, "prompt": PROMPT, "max_tokens": 4, "temperature": 0, "logprobs": 0}
        return self.http.post("/v1/completions", json=body | {"ignore_eos": True})

    def logprobs(self, model):
        return logprobs_in(self.ask(model))


def logprobs_in(answer):
    return answer.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"]


@contextmanager
def traffic(ask):
    answers, done = [], Event()

    def client():
        while not done.is_set():
            answers.append(ask())

    with ThreadPoolExecutor(4) as clients:
        running = [clients.submit(client) for _ in range(4)]
        try:
            yield answers
        finally:
            done.set()
    assert [client.exception() for client in running] == [None] * 4


@pytest.fixture(scope="module")
def root(tmp_path_factory, tiny_adapters):
    root = tmp_path_factory.mktemp("pods")
    (root / "token").write_text("the-admin-token\n")
    for name, folder in tiny_adapters.items():
        shutil.copytree(folder, root / "claim" / name)
    return root


@pytest.fixture(scope="module")
def pods(root, tiny_model):
    with ExitStack() as stack:
        pods = [Pod(tiny_model, root, name) for name in ("old", "new")]
        for pod in pods:
            stack.callback(pod.stop)
        yield [pod.wait() for pod in pods]


@pytest.fixture
def pod(pods):
    return pods[0]


@pytest.fixture(scope="module")
def expected(tiny_model, tiny_adapters):
    def greedy(folder):
        tokens, logprobs = list(PROMPT), []
        for _ in range(4):
            best = tiny.reference_logprobs(tiny_model, folder, tokens)[-1].max(0)
            tokens.append(int(best.indices))
            logprobs.append(float(best.values))
        return pytest.approx(logprobs, abs=1e-3)

    return {name: greedy(tiny_adapters[name]) for name in ("small", "large")}


@pytest.mark.parametrize(
    "route",
    ["GET report", "PUT catalog", "POST admit", "GET occupancy", "GET revisions/x", "GET revisions/x/y"],
)
@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer wrong"])
def test_every_admin_route_needs_the_token(pod, route, authorization):
    method, path = route.split()
    assert (
        pod.http.request(method, f"/admin/{path}", headers={"Authorization": authorization}).status_code
        == 401
    )


def test_a_changed_token_takes_the_old_ones_place(pod, root):
    (root / "token").write_text("another")
    try:
        tokens = ("the-admin-token", "another")
        answers = [
            pod.http.get("/admin/report", headers={"Authorization": f"Bearer {token}"}) for token in tokens
        ]
        assert [answer.status_code for answer in answers] == [401, 200]
    finally:
        (root / "token").write_text("the-admin-token")


def test_a_malformed_catalog_is_not_repeated(pod):
    answer = pod.http.put("/admin/catalog", json={"secrets": {"s": {"HF_TOKEN": "hf_x"}}}, headers=ADMIN)
    assert answer.status_code == 400
    assert "hf_x" not in answer.text + pod.log


def test_a_refusal_is_an_answer_with_its_reason(pod, root, tmp_path):
    other = tiny.save_model(tmp_path, hidden_size=48)
    tiny.save_adapter(root / "claim/misfit", other)
    reasons = [pod.admit(f"pvc://claim/{name}").refusal.reason for name in ("misfit", "absent")]
    assert reasons == ["InvalidAdapter", "SourceNotFound"]


def test_an_admission_carries_the_adapters_warnings(pod, root):
    weights = shutil.copytree(root / "claim/small", root / "claim/untrained") / "adapter_model.safetensors"
    tensors = load_file(root / "claim/small" / weights.name)
    save_file({name: tensor * ("lora_B" not in name) for name, tensor in tensors.items()}, weights)
    assert pod.admit("pvc://claim/small").admitted.warnings == []
    assert "zero" in pod.admit("pvc://claim/untrained").admitted.warnings[0]
    # Naming them in a catalog ends their wait for one, so that the next catalog frees them.
    pod.put(*(Entry(name=name, stable=pod.version(f"pvc://claim/{name}")) for name in ("small", "untrained")))
    pod.put()


def test_a_warm_adapter_shows_in_the_report_and_to_gateways(pod):
    version = pod.version("pvc://claim/partial")
    report = pod.put(Entry(name="warm", stable=version, warm_on=["old"]))
    assert report.held[version.pin.revision] == "device"
    assert report.cpu.threads_per_rank == pod.metric("lorakeet_threads", pool="intra_op") == 1
    wait_until(lambda: pod.http.get("/ready").is_success)
    occupancy = Occupancy.model_validate(pod.http.get("/admin/occupancy", headers=ADMIN).json())
    assert (occupancy.url, occupancy.ready, occupancy.models) == (pod.url, True, ["base", "warm"])
    assert pod.http.get("/admin/occupancy?address-only", headers=ADMIN).json()["models"] == ["base"]
    pod.put(Entry(name="renamed", stable=version))
    assert pod.http.get("/admin/occupancy", headers=ADMIN).json()["models"] == ["base", "renamed"]


def test_replacing_under_traffic_gives_one_revisions_answer_and_frees_the_other(pod, expected):
    pod.put(Entry(name="moving", stable=pod.version("pvc://claim/small")))
    with traffic(lambda: pod.logprobs("moving")) as answers:
        for name in ["large", "small"] * 4:
            pod.put(Entry(name="moving", stable=pod.version(f"pvc://claim/{name}")))
            assert pod.logprobs("moving") == expected[name]
    assert answers
    assert all(answer in expected.values() for answer in answers)
    pod.put()
    wait_until(lambda: pod.metric("lorakeet_adapter_bytes") == 0)


def test_a_private_bucket_is_served_with_its_keys_alone_and_they_show_nowhere(pod, root, s3, expected):
    source, alice, bob = (
        s3.upload(root / "claim/large", "alice", "large"),
        *map(s3.credentials, ("alice", "bob")),
    )
    pin = pod.admit(source, credentials=alice).admitted.pin
    entry = Entry(name="private", stable=Version(source=source, pin=pin, secret="keys"))
    pod.put(entry, secrets={"keys": alice})
    refused = pod.admit(source, credentials=bob)
    assert refused.refusal.reason == "SourceDenied"

    pod.put()
    pod.put(entry, secrets={"keys": bob})
    denied = pod.ask("private")
    assert (denied.status_code, pod.report().failed[pin.revision].reason) == (503, "SourceDenied")
    shown = [refused.model_dump_json(), denied.text, pod.report().model_dump_json()]
    pod.put(entry, secrets={"keys": alice})
    assert pod.logprobs("private") == expected["large"]

    shown += [pod.http.get(path).text for path in ("/metrics", "/v1/models")]
    kept = [
        file.read_bytes() for file in (root / "old").rglob("*") if file.is_file()
    ]  # the log and the cache
    assert not re.search(rb"of-(alice|bob)", "".join(shown).encode() + b"".join(kept))


def test_unloading_under_traffic_ends_each_request_rightly_or_as_unknown(pod, expected):
    entry = Entry(name="passing", stable=pod.version("pvc://claim/small"))
    with traffic(lambda: pod.ask("passing")) as answers:
        for entries, status in [([entry], 200), ([], 404)] * 4:
            pod.put(*entries)
            assert pod.ask("passing").status_code == status
    assert {answer.status_code for answer in answers} <= {200, 404}
    served = [logprobs_in(answer) for answer in answers if answer.is_success]
    assert served == [expected["small"]] * max(1, len(served))
    wait_until(lambda: pod.metric("lorakeet_adapter_bytes") == 0)


def test_a_new_pod_takes_overwritten_bytes_from_its_peer_before_it_is_ready(pods, root, expected):
    old, new = pods
    for name, first in (("kept", "small"), ("lost", "large")):
        shutil.copytree(root / "claim" / first, root / "claim" / name)
    kept, lost = (Entry(name=name, stable=old.version(f"pvc://claim/{name}")) for name in ("kept", "lost"))
    old.put(kept, lost)
    old.put(kept)
    for name in ("kept", "lost"):
        shutil.copytree(root / "claim/partial", root / "claim" / name, dirs_exist_ok=True)

    assert new.http.get("/ready").status_code == 503
    new.mount(kept, lost, peers=[new.url, old.url])
    wait_until(lambda: new.http.get("/ready").is_success)
    old.put()
    assert new.logprobs("kept") == expected["small"]
    assert new.report().failed[lost.stable.pin.revision].reason == "RevisionLost"
    assert "no longer holds" in new.ask("lost").json()["error"]["message"]
    assert new.report().model == old.report().model


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: os.truncate(file, 100)])
def test_a_real_server_fetches_a_damaged_copy_again(pod, root, expected, damage):
    version = pod.version("pvc://claim/small")
    pod.put(Entry(name="damaged", stable=version))
    (file,) = (root / "old").rglob(f"{version.pin.revision.removeprefix('blake3:')}/*.safetensors")
    damage(file)
    assert pod.logprobs("damaged") == expected["small"]
    assert file.read_bytes() == (root / "claim/small" / file.name).read_bytes()


def test_a_peer_gives_the_files_in_a_revisions_subfolder_and_no_others(pod, root):
    name = "additional_chat_templates/tool_use.jinja"
    shutil.copytree(root / "claim/small", root / "claim/tools")
    write(root / "claim/tools", {name: b"{% for m in messages %}{{ m.content }}{% endfor %}"})
    route = f"/admin/revisions/{pod.version('pvc://claim/tools').pin.revision}"
    assert name in pod.http.get(route, headers=ADMIN).json()
    assert pod.http.get(f"{route}/{name}", headers=ADMIN).text.startswith("{% for")
    assert pod.http.get(f"{route}/..%2Flock", headers=ADMIN).status_code == 404
