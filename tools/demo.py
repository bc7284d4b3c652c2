"""`make demo`: the whole path on a cluster of its own, from `kubectl apply` to answers and metrics."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tools.local_cluster.cluster import Cluster
from tools.programs import ROOT, ToolError
from tools.waiting import wait_for

EXAMPLES = ROOT / "examples"
DEPLOYMENT = "smol"
MODELS = [DEPLOYMENT, "pirate", "json"]
QUESTION = "What is the capital of France?"
KINDS = "inferencedeployments,loraadapters"
STAGES = ["fetch", "pack", "upload", "total"]
TRAFFIC_SECONDS = 8
CLIENTS_A_MODEL = 4


def step(title: str) -> None:
    print(f"\n== {title}", flush=True)


def deploy(cluster: Cluster) -> None:
    step("Installing the chart")
    cluster.start_prometheus()
    cluster.install_chart()

    step("Training two adapters (about a minute)")
    claim = cluster.layout.claim("default", "adapters")
    # The cluster shares the cores, and threads that spin would wait for one that is not running.
    environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
    subprocess.run([sys.executable, EXAMPLES / "train_adapters.py", claim], env=environment, check=True)

    step("kubectl apply -f examples/")
    print(cluster.kubectl("apply", "--filename", EXAMPLES), flush=True)
    try:
        cluster.kubectl("wait", KINDS, "--all", "--for=condition=Ready", "--timeout=10m")
    except ToolError as error:
        raise ToolError(f"{error}\n{cluster.kubectl('describe', KINDS)}") from None
    print(cluster.kubectl("get", KINDS), end="")


def ask(client: httpx.Client, model: str) -> str:
    messages = [{"role": "user", "content": QUESTION}]
    request = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 40}
    response = client.post("/v1/chat/completions", json=request).raise_for_status()
    return str(response.json()["choices"][0]["message"]["content"])


def send_traffic(client: httpx.Client) -> None:
    deadline = time.monotonic() + TRAFFIC_SECONDS

    def keep_asking(model: str) -> None:
        while time.monotonic() < deadline:
            ask(client, model)

    with ThreadPoolExecutor(len(MODELS) * CLIENTS_A_MODEL) as pool:
        list(pool.map(keep_asking, MODELS * CLIENTS_A_MODEL))


def scraped(cluster: Cluster, label: str, expression: str) -> dict[str, float]:
    series = wait_for(lambda: cluster.query(expression), f"Prometheus to have {expression}")
    return {each["metric"].get(label, ""): float(each["value"][1]) for each in series}


def print_metrics(cluster: Cluster, seconds: int) -> None:
    load = "sum by (stage) (lorakeet_adapter_load_seconds_{})"
    stages = scraped(cluster, "stage", f"{load.format('sum')} / ({load.format('count')} > 0)")
    print("adapter load latency, mean:", ", ".join(f"{name} {stages[name] * 1000:.1f} ms" for name in STAGES))
    rates = scraped(
        cluster, "adapter", f"sum by (adapter) (rate(lorakeet_generation_tokens_total[{seconds}s]))"
    )
    shares = ", ".join(f"{name or DEPLOYMENT} {rate:.1f}" for name, rate in rates.items())
    print(f"output tokens per second: {sum(rates.values()):.1f} ({shares})")


def show(cluster: Cluster) -> None:
    url = cluster.service_url(DEPLOYMENT)
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        step(f"Asking {url}: {QUESTION}")
        for model in MODELS:
            print(f"{model:>8}: {ask(client, model)}", flush=True)

        step(f"What Prometheus scraped, with {CLIENTS_A_MODEL} clients on each of the three")
        began = time.monotonic()
        send_traffic(client)
    print_metrics(cluster, round(time.monotonic() - began))


def main() -> None:
    step("Starting a local cluster")
    try:
        with tempfile.TemporaryDirectory(prefix="lorakeet-") as folder, Cluster(Path(folder)) as cluster:
            deploy(cluster)
            show(cluster)
    except ToolError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
