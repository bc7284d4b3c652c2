"""An engine process with the fault that the variable FAULT names."""

import os
import signal
import threading

from benchmarks.frontend.paced_engine import PacedEngine
from lorakeet.engine import process
from lorakeet.engine.messages import Failed, Generate

FAULT = os.environ["FAULT"]


class FailingEngine(PacedEngine):
    def __init__(self, config):
        if FAULT == "driver":
            raise RuntimeError("The NVIDIA driver on your system is too old\n(found version 11040).")
        if FAULT == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        super().__init__(config)

    def send(self, command):
        if not isinstance(command, Generate):
            return
        if FAULT == "nan":
            self._events.append(Failed(command.id, "engine", "the logits are NaN"))
        else:
            raise RuntimeError("NCCL error: unhandled system error")

    def close(self):
        if FAULT == "nccl":
            threading.Event().wait()


process.run(check=FailingEngine, build=FailingEngine)
