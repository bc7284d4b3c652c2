"""A profiler trace of some steps."""

import json
import re
from pathlib import Path

import torch

from lorakeet.engine.messages import Event, Failed, Profile, Profiled

# A graph's replay runs no Python, so kernels are labelled by their names. The first match counts.
_LABELS = {
    "matmul + LoRA": re.compile("matmul_fused_lora"),
    "LoRA": re.compile("^lora_"),
    "attention": re.compile("^attention_"),
    "routing": re.compile("^routing_"),
    "sampling": re.compile("^sampling_"),
    "matmul": re.compile("matmul|nvjet|gemm|gemv|cutlass|splitKreduce"),
}


class Trace:
    def __init__(self, command: Profile) -> None:
        self._command = command
        self.id, self.steps_left = command.id, command.steps
        self._profiler = torch.profiler.profile()
        self._profiler.start()

    def cancel(self) -> None:
        self._profiler.stop()

    def finish(self) -> Event:
        self._profiler.stop()
        path = Path(self._command.path)
        try:
            self._profiler.export_chrome_trace(str(path))
            trace = json.loads(path.read_bytes())
            for event in trace["traceEvents"]:
                if event.get("cat") == "kernel":
                    name = event["name"]
                    label = next((label for label, names in _LABELS.items() if names.search(name)), "other")
                    event["name"] = f"{label}: {name}"
            path.write_text(json.dumps(trace))
        except (OSError, RuntimeError) as error:
            return Failed(self._command.id, "engine", f"the trace cannot be written: {error}")
        return Profiled(self._command.id)
