"""A real `lorakeet serve` on a free loopback port.

with Server(model, "--allow-runtime-adapters", folder=tmp_path) as server:
    server.openai.completions.create(model="base", prompt="Hello")
"""

import functools
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

LORAKEET = str(Path(sys.executable).with_name("lorakeet"))


def wait_until(condition, seconds=120):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


class Server:
    """Serves the model as "base" on one CPU thread, unless flags say otherwise. Log and cache go in `folder`.

    It starts when it is made, so that several can start at once. `with`, or `wait`, waits for it to listen.
    """

    def __init__(self, model, *flags, folder, env=None, api_key="none", command=(LORAKEET,)):
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._log = Path(folder) / "server.log"
        self._api_key = api_key
        defaults = {
            "LORAKEET_HOST": "127.0.0.1",
            "LORAKEET_PORT": "0",
            "LORAKEET_SERVED_MODEL_NAME": "base",
            "LORAKEET_DEVICE": "cpu",
            "LORAKEET_THREADS": "1",
            "LORAKEET_CACHE_DIR": str(Path(folder) / "cache"),
        }
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "serve", str(model), *map(str, flags)],
                env=os.environ | defaults | (env or {}),
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self.wait()

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        return self._log.read_text()

    def wait(self):
        def address():
            assert self.process.poll() is None, f"the server has ended:\n{self.log}"
            return re.search(r"Serving .* at (http://[\d.]+:\d+)", self.log)

        try:
            self.url = wait_until(address, 300)[1]
        except BaseException:
            self.stop()
            raise
        headers = {"Authorization": f"Bearer {self._api_key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._api_key, max_retries=0)
        return self

    @functools.cached_property
    def anthropic(self):
        import anthropic  # here, since it takes a second and few tests need it

        # With a timeout of its own, the client does not insist that a long answer be streamed.
        return anthropic.Anthropic(base_url=self.url, api_key=self._api_key, max_retries=0, timeout=120)

    def stop(self):
        if hasattr(self, "http"):
            self.http.close()
            self.openai.close()
        if "anthropic" in vars(self):
            self.anthropic.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples that have the name and the labels."""
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())
