"""Keeps the threads that load adapters out of the step loop's way.

Inspecting an adapter is some 10 ms of pure Python. If that shares the GIL evenly with the step loop, the loop
launches the next step late, and every stream waits.

A thread that wants the GIL sleeps for the switch interval, and then makes the holder give it up. A process
has one interval, but Linux lengthens each sleep by the thread's own timer slack. So the step loop, with
almost no slack, gets the GIL back quickly, and a loader, with much, seldom takes it away. A loader still gets
it as soon as the step loop waits for the GPU.
"""

import ctypes
import sys

import torch

_SWITCH_SECONDS = 5e-6
"""Python's default is 5 ms."""
_STEP_LOOP_SLACK_SECONDS = 1e-6
_LOADER_SLACK_SECONDS = 500e-6
"""Linux's default is 50 µs."""
_PR_SET_TIMERSLACK = 29


def prioritize_step_loop() -> None:
    """Called in the thread that steps."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    _set_timer_slack(_STEP_LOOP_SLACK_SECONDS)


def init_loader_thread() -> None:
    _set_timer_slack(_LOADER_SLACK_SECONDS)
    # Each thread that calls torch would otherwise start a whole pool of its own.
    torch.get_num_threads()  # A thread's first call sets its count from the process's.
    torch.set_num_threads(1)


def _set_timer_slack(seconds: float) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(round(seconds * 1e9)))
